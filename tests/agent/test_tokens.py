import pytest

from ferrule.agent._tokens import estimate_tokens

PROSE = (
    "The server is started when its first call arrives, and it is stopped again after it has been idle for a while. "
    "Nothing else changes, so you can leave this option on."
)
CODE = """def total(rows):
    return sum(row.price * row.count for row in rows if row.count > 0)


print(total(load_rows(path)))
"""
CHINESE = "服务器在第一次调用时启动，空闲一段时间后会自动停止。其他行为不变，所以可以一直开启这个选项。"
ARGUMENTS = {"query": {"type": "string"}, "maxResults": {"type": "integer", "default": 10}}
TOOL = {
    "name": "docs__search",
    "description": "Search the manual.",
    "input_schema": {"type": "object", "properties": ARGUMENTS, "required": ["query"]},
}


@pytest.mark.parametrize(("value", "by_o200k_base"), [(PROSE, 36), (CODE, 29), (CHINESE, 29), (TOOL, 46)])
def test_it_is_near_a_real_tokenizers_count(value, by_o200k_base):
    assert estimate_tokens(value) == pytest.approx(by_o200k_base, rel=0.2)


def test_what_json_cannot_hold_is_counted_as_it_would_be_sent():
    assert estimate_tokens({"a": float("inf")}) == estimate_tokens('{"a":null}')
    assert estimate_tokens("\ud800") == 1
    assert estimate_tokens("") == 0
