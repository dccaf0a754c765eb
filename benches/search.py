"""Tool search: its speed at 10,000 tools, and its recall on ToolE.

FOLDER is `dataset` in github.com/HowieHwong/MetaTool. `--embed` adds recall with all-MiniLM-L6-v2, which it downloads,
and needs `pip install onnxruntime 'tokenizers>=1' huggingface-hub`.
"""

from __future__ import annotations

import argparse
import asyncio
import csv
import json
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import ferrule
import timing

PUPPET = Path(__file__).resolve().parent.parent / "tests" / "servers" / "puppet.py"
MODEL = "Xenova/all-MiniLM-L6-v2"
TOOLS, SEARCHES, WIDTH = 10_000, 500, 384
TARGET_MS, TARGET_RECALL, TARGET_FUSED_RECALL = 5, 60, 75

Embed = Callable[[list[str]], Any]


def serving(folder: Path, tools: Iterable[dict[str, Any]]) -> dict[str, Any]:
    (path := folder / "tools.json").write_text(json.dumps(list(tools)))
    return {"mcpServers": {"s": {"command": sys.executable, "args": [str(PUPPET), f"--tools={path}"]}}}


def long_tools(descriptions: dict[str, str], queries: list[str]) -> Iterable[dict[str, Any]]:
    """About 1,600 characters each. They are made of the queries' own words, so every query matches thousands."""
    chance, names, sentences = random.Random(0), list(descriptions), list(descriptions.values())
    for number in range(TOOLS):
        arguments = {
            name: {"type": "string", "description": chance.choice(queries)} for name in chance.sample(names, 5)
        }
        yield {
            "name": f"{chance.choice(names)}_{number}",
            "description": " ".join(chance.sample(sentences, 4) + chance.sample(queries, 3)),
            "inputSchema": {"type": "object", "properties": arguments},
        }


async def first_search(session: ferrule.Session, embed: Embed | None) -> tuple[float, float]:
    """Its milliseconds, and the longest that the event loop was held up meanwhile."""
    started, longest = perf_counter(), 0.0
    search = asyncio.create_task(session.search_tools("weather", embed=embed))
    while not search.done():
        before = perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, perf_counter() - before - 0.001)
    await search
    return (perf_counter() - started) * 1000, longest * 1000


async def speed(source: dict[str, Any], queries: list[str]) -> bool:
    vectors = np.random.default_rng(0).standard_normal((TOOLS, WIDTH), dtype=np.float32)

    def free_embed(texts: list[str]) -> Any:
        return vectors[[hash(text) % TOOLS for text in texts]]

    def row(name: str, seconds: list[float], *first: float) -> bool:
        median, worst = statistics.median(seconds) * 1000, statistics.quantiles(seconds, n=100)[-1] * 1000
        timing.print_row(name, *map(timing.figure, (median, worst, *first)), *[""] * (2 - len(first)))
        return median < TARGET_MS

    met = []
    timing.print_header(f"{TOOLS:,} tools", "Median (ms)", "p99 (ms)", "First search (ms)", "Its longest stall (ms)")
    for name, embed in (("BM25", None), (f"with {WIDTH} dimensions", free_embed)):
        async with ferrule.connect(source) as session:
            first, blocking = await first_search(session, embed), ferrule.SyncSession(session)
            awaited, blocked = [], []
            for query in queries:
                started = perf_counter()
                await session.search_tools(query, embed=embed)
                awaited.append(perf_counter() - started)
            for query in queries:
                started = perf_counter()
                blocking.search_tools(query, embed=embed)
                blocked.append(perf_counter() - started)
            met += row(f"{name}, async", awaited, *first), row(f"{name}, blocking", blocked)
    return all(met)


def mini_lm() -> Embed:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = Truncation(max_length=256), None
    encode = tokenizer.compile().encode

    def vector(text: str) -> Any:
        ids = np.array([encode(text).ids], dtype=np.int64)
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return model.run(None, given)[0][0].mean(axis=0)

    return lambda texts: [vector(text) for text in texts]


async def recall(source: dict[str, Any], labelled: list[list[str]], with_model: bool) -> bool:
    """The weights were chosen on the even rows."""
    methods = [("BM25", None, TARGET_RECALL)] + (
        [(f"with {MODEL}", mini_lm(), TARGET_FUSED_RECALL)] if with_model else []
    )
    met = []
    timing.print_header("Recall@5 (%)", "Even rows", "Odd rows (held out)", f"All {len(labelled):,}", "Target")
    async with ferrule.connect(source) as session:
        for name, embed, target in methods:
            hits = [
                100 * any(tool.definition["name"] == wanted for tool in await session.search_tools(query, embed=embed))
                for query, wanted in labelled
            ]
            timing.print_row(name, *(f"{np.mean(part):.1f}" for part in (hits[::2], hits[1::2], hits)), str(target))
            met.append(np.mean(hits) >= target)
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--embed", action="store_true")
    parser.add_argument("--only", choices=["speed", "recall"])
    args = parser.parse_args()
    descriptions = json.loads((args.folder / "plugin_des.json").read_bytes())
    with (args.folder / "data" / "all_clean_data.csv").open(encoding="utf-8", newline="") as file:
        labelled = list(csv.reader(file))[1:]
    queries, met = [query for query, _ in labelled], []
    with timing.new_stage() as stage:
        os.environ["FERRULE_HOME"] = str(stage.folder / "home")
        if args.only != "recall":
            longest = sorted(queries, key=len)[-len(queries) // 10 :]
            source = serving(stage.folder, long_tools(descriptions, queries))
            met.append(asyncio.run(speed(source, random.Random(0).sample(longest, SEARCHES))))
        if args.only != "speed":
            tools = ({"name": name, "description": text, "inputSchema": {}} for name, text in descriptions.items())
            met.append(asyncio.run(recall(serving(stage.folder, tools), labelled, args.embed)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
