import pickle

import pytest


def text(value):
    return {"type": "text", "text": value}


IMAGE = {"type": "image", "mimeType": "image/png", "data": "AAAA"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"content": [text("a"), IMAGE, text("b")]}, "a\nb"),
        ({"content": [text("")]}, ""),
        ({"content": []}, "{}"),
        ({}, "{}"),
        ({"content": None, "structuredContent": {"é": 1}}, '{"é": 1}'),
        ({"content": [text("")], "structuredContent": [0]}, "[0]"),
        ({"content": [text("summary")], "structuredContent": {"n": 1}}, "summary"),
        ({"content": [IMAGE]}, "[image image/png]"),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}]}, "inside"),
        ({"content": "bare"}, "bare"),
        ({"content": [7, text(8)]}, "7\n8"),
    ],
)
async def test_text(session, value, expected):
    assert (await session.call("p__result", {"value": value})).text == expected


async def test_blocks_and_structure_are_both_kept(session):
    result = await session.call("p__result", {"value": {"content": [IMAGE], "structuredContent": {}}})
    assert (result.content, result.structured, result.is_error) == ([IMAGE], {}, False)


async def test_a_tools_own_failure_is_a_result(session):
    result = await session.call("p__result", {"value": {"content": [text("no such file")], "isError": True}})
    copy = pickle.loads(pickle.dumps(result))
    assert (result.is_error, copy.is_error, copy.text) == (True, True, "no such file")
    assert "no such file" not in repr(result)


LONG = 'a "long" line é\n' * 10_000


@pytest.mark.parametrize("after", [[], [text("b")], [IMAGE]])
async def test_a_large_result_reads_like_a_small_one(session, after):
    value = {"content": [text(LONG), *after], "isError": True}
    result = await session.call("p__result", {"value": value})
    assert (result.text, result.is_error) == (LONG + ("\nb" if after == [text("b")] else ""), True)
    assert result.raw == value
