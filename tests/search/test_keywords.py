"""What a query finds, by words alone."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from ferrule import UsageError
from ferrule._search import ToolSearch
from ferrule._support import background
from support import ROOT, TOOLS, config

ORDER = {
    "type": "object",
    "properties": {
        "shippingSpeed": {"anyOf": [{"enum": ["overnight", 3, None]}, {"const": "pigeon"}]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/a~1b"}},
        "description": {"$ref": "#/$defs/missing"},
    },
    "$defs": {
        "a/b": {"properties": {"sku": {"description": "A barcode"}, "parts": {"$ref": "#/$defs/a~1b"}}},
        "unused": {"description": "zeppelin"},
    },
}
SHOP = {
    "getHTTPStatus": "",
    "list_s3_buckets": "",
    "base64encode": "",
    "issues": "Searching GitHub for open URLs, in a café",
    "order": {"inputSchema": ORDER},
    "weather": "根据城市名称查询天气",
    "train": "查询12306火车票余票",
    "查找书籍": "",
    "docs": "读取PDF文件",
    "mail": "メールを送信します",
    "calendar": "일정을 추가합니다",
    "money": "แปลงสกุลเงิน",
    "post": "Отправить письмо",
}
FINDS = {
    "http status": "getHTTPStatus",
    "S3": "list_s3_buckets",
    "bucket": "list_s3_buckets",
    "encode": "base64encode",
    "searches": "issues",
    "github": "issues",
    "url": "issues",
    "CAFE": "issues",
    "speed of shipping": "order",
    "overnight": "order",
    "pigeons": "order",
    "sku": "order",
    "barcode": "order",
    "明天上海天气怎么样": "weather",
    "帮我查询火车票": "train",
    "12306": "train",
    "书": "查找书籍",
    "打开这个ｐｄｆ": "docs",
    "メール送信": "mail",
    "일정 추가": "calendar",
    "สกุลเงิน": "money",
    "ПИСЬМО": "post",
    'NOT summary:"barcode AND (* -\ud800\0': "order",
}


def names(tools):
    return [tool.definition["name"] for tool in tools]


async def test_names_descriptions_and_arguments_in_any_script(serving):
    async with ferrule.connect(serving(SHOP)) as session:
        firsts = {query: names(await session.search_tools(query, 1)) for query in FINDS}
        assert firsts == {query: [name] for query, name in FINDS.items()}
        for query in ("zeppelin", "object", "what is the", "*", "龘"):
            assert await session.search_tools(query) == []


async def test_an_exact_name_comes_first(serving):
    tools = {
        "read_file_lines": "Read a file. Reads files.",
        "read_file": "Gives " + "the usual contents " * 30,
        "do": "",
    }
    async with ferrule.connect(serving(tools)) as session:
        assert names(await session.search_tools("read file")) == ["read_file_lines", "read_file"]
        for query in ("s__read_file", " read_file\n"):
            assert names(await session.search_tools(query)) == ["read_file", "read_file_lines"]
        assert names(await session.search_tools("do")) == ["do"]


async def test_equals_keep_their_order_up_to_any_limit(serving):
    tools = {f"t{number}": "the same words" for number in range(1000, 1400)}
    async with ferrule.connect(serving(tools)) as session:
        assert await session.search_tools("same words") == list(session.tools[:5])
        assert await session.search_tools("same words", 10**30) == list(session.tools)


async def test_only_what_a_model_is_offered(serving):
    tools = {"open": "a door", "denied": "a door", "app": {"description": "door", "_meta": {"ui": {"visibility": []}}}}
    async with ferrule.connect(serving(tools), approval={"tools": {"s__denied": "deny"}}) as session:
        assert len(session.tools) == 3
        for query in ("door", "s__denied"):
            assert set(names(await session.search_tools(query))) <= {"open"}
        assert names(await session.search_tools("door")) == ["open"]
    async with ferrule.connect(serving({})) as session:
        assert await session.search_tools("door") == []


def test_real_servers():
    servers = {name: {"command": str(TOOLS / "servers" / "bin" / f"mcp-server-{name}")} for name in ("time", "git")}
    with ferrule.connect_sync(config(**servers)) as session:
        assert session.search_tools("switch to another branch")[0].name == "git__git_checkout"
        assert {tool.server for tool in session.search_tools("IANA")} == {"time"}


@pytest.mark.parametrize(
    ("query", "limit", "cause"),
    [
        (None, 5, "must be a string, not NoneType"),
        (" \n", 5, "is empty"),
        ("a" * 10_001, 5, "10,001 characters"),
        *(("add", limit, f"limit must be .* not {limit!r}") for limit in (0, -1, 2.0, True, "3", None)),
    ],
    ids=range(9),
)
async def test_bad_queries_and_limits(query, limit, cause):
    with pytest.raises(UsageError, match=cause):
        await ToolSearch().search([], query, limit)


async def test_a_session_that_is_not_open(serving):
    with pytest.raises(UsageError, match="open"):
        await ferrule.connect(serving({})).search_tools("door")


def test_a_session_that_never_searches_loads_none_of_it():
    program = """if True:
        import sys, ferrule
        with ferrule.connect_sync("examples/calc") as session:
            assert not {"ferrule._search", "tantivy"} & set(sys.modules)
            assert session.search_tools("divide") and "numpy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


class Described(ferrule.Tool):
    _compile = None

    def __init__(self, description, schema):
        self.name, self.definition = "t", {"name": "t", "description": description, "inputSchema": schema}


KEYWORDS = st.sampled_from(["properties", "items", "anyOf", "$ref", "enum", "const", "description", "$defs", "0"])
POINTERS = st.lists(KEYWORDS, max_size=3).map(lambda steps: "/".join(["#", *steps]))
SCHEMAS = st.recursive(
    st.none() | st.integers() | st.text(max_size=5) | POINTERS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@given(st.text(st.characters(exclude_categories=())), SCHEMAS)
def test_no_text_or_schema_keeps_a_tool_from_being_found(text, schema):
    tool = Described(f"{text} needle", schema)
    assert background.wait(ToolSearch().search([tool], f"needles {text}", 5)) == [tool]
