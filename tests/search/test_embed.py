"""Searching with an `embed` function, and what is kept between searches."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule import UsageError
from ferrule._search import ToolSearch, keywords
from support import backend, config, puppet, until

TOPICS = [("rain", "umbrella"), ("money", "invoice", "refund"), ("song", "music")]
TOOLS = {"play": "Plays a song", "bill": "Sends an invoice", "repay": "Makes a refund", "forecast": "Predicts rain"}


class Model:
    """Has a dimension for each topic, and remembers what it was given."""

    def __init__(self):
        self.texts = []

    def encode(self, texts):
        self.texts += texts
        return [[sum(word in text for word in topic) for topic in TOPICS] for text in texts]


def names(tools):
    return [tool.definition["name"] for tool in tools]


@pytest.mark.parametrize("form", ["lists", "array", "async", "awaitable"])
async def test_meaning_and_words_are_fused(serving, form):
    model, loops = Model(), set()

    async def later(texts):
        loops.add(asyncio.get_running_loop())
        return model.encode(texts)

    embed = {
        "lists": model.encode,
        "array": lambda texts: np.array(model.encode(texts), dtype=np.float16) * 300,
        "async": later,
        "awaitable": lambda texts: later(texts),
    }[form]
    async with ferrule.connect(serving(TOOLS)) as session:
        assert await session.search_tools("umbrella") == []
        assert names(await session.search_tools("umbrella", 1, embed=embed)) == ["forecast"]
        assert names(await session.search_tools("money", 2, embed=embed)) == ["bill", "repay"]
        assert names(await session.search_tools("make money", 2, embed=embed)) == ["repay", "bill"]
        assert names(await ToolSearch(embed).search(session.tools, "music", 1)) == ["play"]
        assert loops <= {asyncio.get_running_loop()}
    with ferrule.connect_sync(serving(TOOLS), embed=embed) as blocking:
        assert names(blocking.search_tools("umbrella", 1)) == ["forecast"]


async def test_only_a_real_change_is_indexed_and_embedded(monkeypatch):
    model, builds, build = Model(), [], keywords.Keywords
    monkeypatch.setattr(keywords, "Keywords", lambda documents: builds.append(1) or build(documents))
    async with ferrule.connect(config(p=puppet()), embed=model.encode) as session:
        await session.search_tools("echo")
        assert len(model.texts) == len(session.tools) + 1
        model.texts.clear()

        async with ferrule.connect(config(p=puppet())) as twin:
            [found] = await backend(session)._search.search(twin.tools, "echo", 1)
            assert found in twin.tools
        await session.search_tools("echo", embed=model.encode)
        assert (model.texts, len(builds)) == (["echo", "echo"], 1)
        model.texts.clear()

        changed = {"name": "echo", "description": "Predicts rain", "inputSchema": {"type": "object"}}
        await session.call("p__relist", {"definitions": [changed]})
        await until(lambda: any("rain" in tool.description for tool in session.tools))
        assert names(await session.search_tools("umbrella", 1)) == ["echo"]
        assert (model.texts, len(builds)) == (["p echo: Predicts rain", "umbrella"], 2)


def test_many_threads_and_loops_share_one_build_and_never_overlap_in_embed(serving):
    model, inside = Model(), threading.Lock()

    def embed(texts):
        assert inside.acquire(blocking=False)
        vectors = model.encode(texts)
        np.linalg.svd(np.ones((60, 60)))  # lets other threads run
        inside.release()
        return vectors

    session = ferrule.connect(serving(TOOLS | {f"t{number}": "" for number in range(200)}), embed=embed)
    with ferrule.SyncSession(session) as blocking, ThreadPoolExecutor(8) as pool:
        ways = [lambda: blocking.search_tools("umbrella", 1), lambda: asyncio.run(session.search_tools("umbrella", 1))]
        assert list(pool.map(lambda way: names(way()), ways * 8)) == [["forecast"]] * 16
    assert len(model.texts) == 204 + 16


async def test_a_slow_embed_holds_up_nothing_else_and_can_be_cancelled():
    entered, release = threading.Event(), threading.Event()

    def embed(texts):
        entered.set()
        release.wait()
        return Model().encode(texts)

    async with ferrule.connect(config(p=puppet())) as session:
        search = asyncio.create_task(session.search_tools("echo", embed=embed))
        await until(entered.is_set)
        assert (await session.call("p__echo", {"text": "hi"})).text == "hi"
        assert names(await session.search_tools("echo")) == ["echo"]
        search.cancel()
        release.set()
        assert names(await session.search_tools("echo", 1, embed=embed)) == ["echo"]


async def test_a_failure_is_raised_and_what_was_embedded_is_kept(serving):
    model, failures = Model(), [OSError("rate limited")]

    def embed(texts):
        if model.texts and failures:
            raise failures.pop()
        return model.encode(texts)

    async with ferrule.connect(serving({f"t{number}": "" for number in range(150)}), embed=embed) as session:
        with pytest.raises(OSError, match="rate limited"):
            await session.search_tools("rain")
        assert len(await session.search_tools("rain")) == 5
    assert len(model.texts) == 150 + 1


async def test_no_secret_is_embedded_or_can_be_searched_for(serving):
    secret, model = "sk_liveZebra9Qx7Lm2Pw4Rt8", Model()
    tools = {
        secret: "",
        "cut": "x" * 1975 + f" {secret}",
        "argument": {"inputSchema": {"type": "object", "properties": {"key": {"enum": [secret]}}}},
    }
    async with ferrule.connect(serving(tools, env={"API_KEY": secret})) as session:
        await session.search_tools(f"use {secret}", embed=model.encode)
        assert await session.search_tools("zebra") == []
    assert len(model.texts) == 4
    assert all("[redacted]" in text and "Zebra" not in text for text in model.texts)


@pytest.mark.parametrize(
    ("embed", "cause"),
    [
        ("all-MiniLM-L6-v2", "takes a function from texts to vectors, not str"),
        (lambda texts: None, "for 4 it returned NoneType"),
        (lambda texts: [[1, 2]], r"for 4 it returned the shape \(1, 2\)"),
        (lambda texts: [1.0] * len(texts), r"the shape \(4,\)"),
        (lambda texts: [[]] * len(texts), r"the shape \(4, 0\)"),
        (lambda texts: [[1] * len(text) for text in texts], "all of one length"),
        (lambda texts: [{"embedding": [1]}] * len(texts), "vectors of numbers"),
        (lambda texts: [[1, float("nan")]] * len(texts), "NaN"),
        (lambda texts: np.ones((len(texts), len(texts))), "length 1, and earlier of length 4"),
    ],
)
async def test_a_bad_embed(serving, embed, cause):
    with pytest.raises(UsageError, match=cause):
        async with ferrule.connect(serving(TOOLS), embed=embed) as session:
            await session.search_tools("rain")
