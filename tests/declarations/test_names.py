import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule._config import ServerSpec, ToolFilter
from ferrule._config.names import exposed_names, safe_name, server_prefix, unmatched_filters

SAFE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
TOOLS = ["search", "search_docs", "fetch", "fetch_private", "Fetch", "a?[b]"]


def server(id="docs", **fields):
    return ServerSpec(id=id, capability="", **fields)


@pytest.mark.parametrize(
    ("tools", "kept"),
    [
        (ToolFilter(), TOOLS),
        (ToolFilter(("search_docs", "fetch*"), ("fetch_private",)), ["search_docs", "fetch"]),
        (ToolFilter(drop=("*ch*",)), ["a?[b]"]),
        (ToolFilter(("a?[b]*", "f?tch*")), ["a?[b]"]),
        (ToolFilter(("search", "fetch*"), wildcards=False), ["search"]),
        (ToolFilter(("search",), ("search",)), []),
    ],
)
def test_filters(tools, kept):
    assert list(exposed_names(server(tools=tools), TOOLS)) == kept


def test_unmatched_filters():
    spec = server(tools=ToolFilter(("serch", "fetch*"), ("rm*", "Fetch")))
    assert unmatched_filters(spec, TOOLS) == ["serch", "rm*"]


def test_names():
    assert exposed_names(server(), ["search", "files.read"]) == {
        "search": "docs__search",
        "files.read": "docs__files-read",
    }
    assert exposed_names(server(prefixed=False), ["get-sum", "2fa"]) == {"get-sum": "get-sum", "2fa": "tool-2fa"}
    assert server_prefix(server("1password")) == "mcp-1password__"
    assert server_prefix(server("文档")) != server_prefix(server("搜索"))


def test_a_safe_name_keeps_its_spelling_in_a_clash():
    # The checksum is pinned: stored conversations and approval blocks hold these names.
    assert exposed_names(server(), ["a.b", "a-b"]) == {"a-b": "docs__a-b", "a.b": "docs__a-b-1eef715d"}


names = st.text("ab.-_ 1é\ud83d", max_size=4) | st.text("ab.", min_size=1, max_size=2).map(lambda end: "x" * 62 + end)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(names.filter(bool), st.booleans(), st.lists(names, max_size=12), st.randoms())
def test_names_are_safe_distinct_and_independent_of_order(server_id, prefixed, listed, random):
    spec = server(server_id, prefixed=prefixed)
    # A server may also pick the very names that others are given.
    listed += [name.removeprefix(server_prefix(spec)) for name in exposed_names(spec, listed).values()]
    exposed = exposed_names(spec, listed)
    assert exposed.keys() == set(listed)
    assert len(set(exposed.values())) == len(exposed)
    assert all(SAFE.fullmatch(name) for name in (*exposed.values(), safe_name(server_id)))
    assert not prefixed or all(name.startswith(server_prefix(spec)) for name in exposed.values())
    assert exposed_names(spec, random.sample(listed, len(listed))) == exposed
