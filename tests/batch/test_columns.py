"""The columns by which a row sets up its own run."""

import base64
import csv
import json
import shutil
from pathlib import Path

import pytest

from agent.model_server import PNG
from ferrule import UsageError
from ferrule.agent import Completion, ContextFullError
from ferrule.batch import Batch
from support import cli, write

SCHEMA = {"type": "object", "required": ["tools"]}


class Mirror:
    """Answers with what it was sent."""

    async def complete(self, request):
        seen = {
            "system": request.instructions.partition("\n")[0],
            "said": [message["content"] for message in request.messages],
            "images": [image["data"] for message in request.messages for image in message.get("images", ())],
            "tools": [tool["name"] for tool in request.tools],
            "options": request.options,
        }
        return Completion({"role": "assistant", "content": json.dumps(seen)})


async def run(agent, rows, out, **options):
    notices = []
    async with Batch(agent, rows, out, notify=notices.append, **{"provider": Mirror(), **options}) as batch:
        return await batch.run(), notices


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
async def test_each_row_has_its_own_run(agent, out, records, tmp_path, suffix):
    rows = [
        {"prompt": "a", "System": "Be brief.", "tools": "p__echo, p__count", "output_schema": SCHEMA},
        {"messages": [{"role": "system", "content": "Hi."}, {"role": "user", "content": "b"}], "tools": []},
        {"prompt": "c", "images": "a.png", "Model Options": {"seed": 1}},
        {"prompt": "d"},
    ]
    path = write(tmp_path / "data" / f"in{suffix}", "\n".join(map(json.dumps, rows)))
    path.with_name("a.png").write_bytes(base64.b64decode(PNG))
    if suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), delimiter=";")
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    _, [notice] = await run(agent, path, out, concurrency=1, model_options={"seed": 0, "top_p": 1})
    a, b, c, d = (json.loads(record["output"]) for record in records())
    assert (a["system"], a["tools"], records()[0]["structured"]) == ("Be brief.", ["p__echo", "p__count"], a)
    assert (b["system"], b["said"], b["tools"]) == ("Hi.", ["b"], [])
    assert (c["images"], c["options"]) == ([PNG], {"seed": 1, "top_p": 1})
    assert (d["system"], d["options"]["seed"], len(d["tools"]) > 2, "structured" in records()[3]) == (
        "",
        0,
        True,
        False,
    )
    assert "`system` is added" in notice
    assert (await run(agent, path, out, model_options={"seed": 0, "top_p": 1}))[1] == []


async def test_a_bad_cell_fails_its_row_alone(agent, out, records):
    cells = [
        {"model_options": {"api_base": "http://elsewhere"}},
        {"messages": "hello"},
        {"images": ["missing.png"]},
        {"tools": ["echo"]},
        {"tool": "p__echo", "prompt": None, "system": "a"},
        {"output_schema": {"type": "integer"}},
        {"system": float("nan"), "images": None},
    ]
    await run(agent, [{"prompt": "a", **each} for each in cells], out, concurrency=1)
    assert [record["error"] and record["error"]["kind"] for record in records()] == [*["input"] * 5, "model", None]


async def test_a_column_that_the_template_takes_is_text(agent, out, records):
    _, notices = await run(agent, [{"tools": "a saw", "system": "metric"}], out, template="{tools}, {system}")
    assert (json.loads(records()[0]["output"])["said"], notices) == (["a saw, metric"], [])


async def test_one_prompt_for_a_folder_of_images_of_which_one_comes_late(agent, out, records, tmp_path):
    path = write(tmp_path / "in.csv", "Receipts\nid,images,temperature\na,a.png,0\nb,b.png,0\n")
    (tmp_path / "a.png").write_bytes(base64.b64decode(PNG))
    summary, notices = await run(agent, path, out, template="Total this")
    assert (summary.ok, summary.errors, "`temperature` is ignored" in notices[1]) == (1, {"input": 1}, True)
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    await run(agent, path, out, template="Total this", retry_errors=True)
    assert [json.loads(record["output"])["images"] for record in records()] == [[PNG], [PNG]]
    assert "no image is sent" in (await run(agent, path, None, template="Total {images}"))[1][0]


async def test_a_type_for_every_answer(agent, out, records):
    await run(agent, ["a"], out, output_type=dict[str, object])
    assert records()[0]["structured"]["said"] == ["a"]
    with pytest.raises(UsageError, match="could have no effect"):
        await run(agent, [{"tool": "p__echo"}], None, output_type=int)


@pytest.mark.parametrize("change", [{"system": "b"}, {"trim": True}, {"tool_search": "always"}])
async def test_a_resume_notices_a_change(agent, out, change):
    await run(agent, ["a"], out)
    with pytest.raises(UsageError, match="--allow-changes"):
        await run(agent, ["a"], out, **change)


def test_a_job_whose_columns_were_ignored_is_told_and_not_mixed(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "from_0_1_0", tmp_path / "job")
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    write(folder / "rows.jsonl", "\n".join(json.dumps(row | {"system": "linux"}) for row in rows))
    ran = cli("batch", "agent", "rows.jsonl", "-o", "out.jsonl", "--yes", cwd=folder)
    assert (ran.returncode, ran.stderr.count("Rename a column"), "--allow-changes" in ran.stderr) == (2, 1, True)


async def test_trimming_is_asked_for_and_counted(agent, out, records, scripted):
    class Small:
        async def complete(self, request):
            if sum(len(message["content"]) for message in request.messages if message["role"] == "tool") > 1500:
                raise ContextFullError("too long")
            return await scripted.complete(request)

    rows = [json.dumps([["p__echo", {"text": letter * 1000}] for letter in "ab"])]
    summary, _ = await run(agent, rows, None, provider=Small())
    assert "tokens of results (p__echo" in summary.examples["model"]
    summary, _ = await run(agent, rows, out, provider=Small(), trim=True)
    assert (summary.ok, summary.noticed, records()[0]["notices"]) == (1, 1, [summary.first_notice])
