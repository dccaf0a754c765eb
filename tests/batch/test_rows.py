"""What a row gets: its record, its own servers, and only what was approved."""

import asyncio
import json
import os

import pytest

import ferrule
from ferrule import ConnectError, Decision, DeniedError, UsageError
from ferrule.agent import Completion, Usage
from ferrule.batch import Batch
from support import alive, config, governed, puppet, until, write


async def run(source, rows, **options):
    async with Batch(source, rows, **options) as batch:
        return sorted([record async for record in batch], key=lambda record: record["row"])


def script(*steps):
    return json.dumps([[step, {}] if isinstance(step, str) else step for step in steps])


def pids(record):
    return [json.loads(result)["pid"] for result in json.loads(record["output"])]


def blame(records):
    return [record["error"] and (record["error"]["kind"], record["error"]["type"]) for record in records]


async def test_a_record_has_the_answer_and_how_it_came_about(agent, scripted, out, records):
    rows = [{"id": "q", "prompt": script(["p__echo", {"text": "hi"}])}, {"tool": "p__arguments", "arguments": {"a": 1}}]
    asked, called = await run(agent, rows, output=out, provider=scripted)
    assert sorted(records(), key=lambda record: record["row"]) == [asked, called]
    assert (asked["id"], asked["status"], asked["output"], asked["steps"]) == ("q", "ok", '["hi"]', 2)
    assert asked["usage"] == {"input_tokens": 20, "output_tokens": 2}
    assert [message["role"] for message in asked["transcript"]] == ["user", "assistant", "tool", "assistant"]
    assert asked["timings"]["total"] >= asked["timings"]["tools"] > 0
    assert (called["output"], called["structured"], called["steps"]) == ('{"a": 1}', {"a": 1}, 0)


async def test_each_error_says_whose_it_was(tmp_path, scripted):
    agent = governed(tmp_path, manifest={"approval": {"tools": {"p__about": "deny"}}}, p=puppet())
    failing = {"value": {"content": [{"type": "text", "text": "no such city"}], "isError": True}}
    rows = [
        {"prompt": ""},
        {"tool": "p__ecko"},
        {"tool": "p__result", "arguments": failing},
        script("p__about"),
        script("p__crash"),
        script(*["p__echo"] * 5),
        script(["p__result", failing], "p__ecko"),
    ]
    options = {"provider": scripted, "approve": ferrule.approve_all, "limits": {"max_steps": 4}}
    found = await run(agent, rows, **options) + await run(agent, [script("p__hang")], row_timeout=0.1, **options)
    assert blame(found) == [
        ("input", "BadRow"),
        ("input", "UnknownToolError"),
        ("tool", "ToolError"),
        ("policy", "DeniedError"),
        ("infrastructure", "ServerLostError"),
        ("model", "StepLimitError"),
        None,
        ("infrastructure", "RowTimeout"),
    ]
    assert [record["error"]["message"][:7] for record in found[:2]] == ["line 1:", "line 2:"]
    assert found[2]["output"] == "no such city"
    assert found[4]["output"] is None and found[4]["transcript"][-1]["tool_calls"][0]["name"] == "p__crash"


async def test_no_secret_is_written(tmp_path, out):
    source = config(p=puppet(env={"API_TOKEN": "hunter2-hunter2"}))
    await run(source, [{"tool": "p__about"}, {"tool": "p__echo", "arguments": {"text": "hunter2-hunter2"}}], output=out)
    assert "API_TOKEN" in out.read_text() and "hunter2" not in out.read_text()


async def test_rows_are_isolated_and_start_only_what_they_call(tmp_path, scripted):
    source = config(p=puppet(), idle=puppet(f"--mark={tmp_path / 'idle'}"))
    found = await run(source, [script("p__about", "p__about")] * 8, provider=scripted, concurrency=3)
    pairs = [pids(record) for record in found]
    assert all(first == second for first, second in pairs) and len({first for first, _ in pairs}) == 8
    assert len((tmp_path / "idle").read_text().split()) == 1
    listings = [json.loads(record["output"])[0].count("tools/list") for record in found]
    assert sum(listings) == 1


async def test_no_server_outlives_its_row_or_the_batch(tmp_path):
    source = config(p=puppet(f"--mark={tmp_path / 'starts'}"))
    async with Batch(source, [{"tool": "p__about"}] * 100, concurrency=2) as batch:
        async for record in batch:
            await until(lambda record=record: not alive(record["structured"]["pid"]))
            break
    assert 0 < batch.summary.ran < 10
    # A spare that was being spawned just then ends a moment later.
    await until(lambda: not any(alive(int(pid)) for pid in (tmp_path / "starts").read_text().split()))


async def test_named_servers_are_shared_and_a_row_keeps_to_one_replica(scripted):
    rows = [script("a__about", "a__about", "b__about")] * 6
    found = await run(config(a=puppet(), b=puppet()), rows, provider=scripted, share=["a"], replicas=2)
    first, second, own = zip(*map(pids, found), strict=True)
    assert first == second and (len(set(first)), len(set(own))) == (2, 6)
    with pytest.raises(UsageError, match="'c', which is no server's id; the agent has a"):
        await run(config(a=puppet()), rows, provider=scripted, share="c")


async def test_a_server_that_dies_between_calls_fails_its_row(agent, scripted):
    class Killer:
        async def complete(self, request):
            if len(request.messages) == 3:
                os.kill(pid := json.loads(request.messages[-1]["content"])["pid"], 9)
                await until(lambda: not alive(pid))
            return await scripted.complete(request)

    found = await run(agent, [script("p__about", "p__about")], provider=Killer())
    assert blame(found) == [("infrastructure", "ServerLostError")]


async def test_one_crash_of_a_shared_server_does_not_stop_the_batch(agent):
    rows = [*[{"tool": "p__hang"}] * 39, {"tool": "p__crash"}, *[{"tool": "p__echo"}] * 40]
    found = await run(agent, rows, share=True, concurrency=40)
    assert blame(found) == [("infrastructure", "ServerLostError")] * 40 + [None] * 40


async def test_a_stray_cancellation_loses_no_row():
    class Cancelling:
        async def complete(self, request):
            raise asyncio.CancelledError

    assert blame(await run(config(), ["a"], provider=Cancelling())) == [("infrastructure", "CancelledError")]


async def test_waiting_for_a_server_is_not_the_rows_time():
    found = await run(config(p=puppet("--slow=0.7")), [{"tool": "p__echo"}] * 2, row_timeout=0.5, spares=0)
    assert blame(found) == [None, None] and found[1]["timings"]["startup"] > 0


async def test_answers_are_not_given_without_a_server_that_failed(scripted):
    source = config(p=puppet(), broken=puppet("--exit=gone"))
    with pytest.raises(ConnectError, match="without the tools of broken"):
        await run(source, [script()], provider=scripted)
    found = await run(source, [{"tool": "p__echo"}, {"tool": "broken__echo"}])
    assert blame(found) == [None, ("infrastructure", "ConnectError")]


async def test_only_what_rows_can_call_is_asked_about_and_a_refusal_holds(tmp_path):
    asked = []

    def approve(request):
        asked.append(request.tool or request.kind)
        return Decision.DENY if request.tool == "p__about" else Decision.SESSION

    rows = [{"tool": "p__echo"}, {"tool": "p__about"}] * 3
    async with Batch(governed(tmp_path, p=puppet()), rows, approve=approve, concurrency=1) as batch:
        assert asked == ["connect", "p__echo", "p__about"]
        summary = await batch.run()
    assert (len(asked), summary.ok, summary.errors) == (3, 3, {"policy": 3})


@pytest.mark.parametrize(("approve", "message"), [(None, "--yes"), (lambda request: True, "for one call")])
async def test_without_a_lasting_answer_nothing_runs(tmp_path, out, approve, message):
    with pytest.raises(DeniedError, match=message):
        await run(governed(tmp_path, p=puppet()), [{"tool": "p__echo"}], output=out, approve=approve)
    assert not out.exists()


async def test_a_subagent_is_approved_once_isolated_and_accounted_for(tmp_path, scripted):
    agent = governed(tmp_path, grants=["agents.spawn:*"])
    governed(agent / "subagents" / "aide", p=puppet())
    asked = []

    def approve(request):
        asked.append(request)
        return Decision.SESSION

    rows = [script(["aide", {"prompt": script(tool)}]) for tool in ("p__about", "p__about", "p__crash")]
    async with Batch(agent, rows, provider=scripted, approve=approve) as batch:
        settled = len(asked)
        found = sorted([record async for record in batch], key=lambda record: record["row"])
    assert len(asked) == settled > 1
    assert blame(found) == [None, None, ("infrastructure", "ServerLostError")]
    one, two = (pids({"output": json.loads(record["output"])[0]}) for record in found[:2])
    assert one != two
    assert found[0]["usage"]["input_tokens"] == 40


async def test_a_subagent_says_and_costs_what_it_does_in_a_run(tmp_path, scripted):
    class Terse:
        async def complete(self, request):
            if request.messages[0]["content"] == "go on":
                return Completion({"role": "assistant", "content": "And so"}, Usage(100, 5), "length")
            return await scripted.complete(request)

    agent = governed(tmp_path, grants=["agents.spawn:*"])
    governed(agent / "subagents" / "aide", p=puppet())
    options = {"provider": Terse(), "approve": lambda request: Decision.SESSION}
    prompt = script(*[["aide", {"prompt": "go on"}]] * 2)
    async with ferrule.connect(agent, **options) as session:
        answer = await session.run(prompt)
    calls = [{"tool": "aide", "arguments": {"prompt": task}} for task in ("go on", script("p__crash"))]
    asked, called, crashed = await run(agent, [prompt, *calls], **options)
    assert asked["output"] == answer.output and "cut short" in answer.output
    assert asked["usage"]["input_tokens"] == answer.usage.input_tokens == 230
    assert called["usage"] == {"input_tokens": 100, "output_tokens": 5}
    assert blame([crashed]) == [("infrastructure", "ServerLostError")]


async def test_python_tools_and_a_faulty_provider(tmp_path, scripted):
    def double(number: int) -> int:
        return number * 2

    agent = write(tmp_path / "agent.yaml", {"agent": {"id": "plain"}}).parent
    found = await run(agent, [script(["double", {"number": 21}]), "not a script"], provider=scripted, tools=[double])
    assert found[0]["output"] == '["42"]'
    assert blame(found)[1] == ("infrastructure", "JSONDecodeError")


async def test_concurrency_is_reached_and_never_passed():
    class Gathering:
        active = most = 0
        full = asyncio.Event()

        async def complete(self, request):
            self.active += 1
            self.most = max(self.most, self.active)
            if self.active == 50:
                self.full.set()
            await self.full.wait()
            await asyncio.sleep(0)
            self.active -= 1
            return Completion({"role": "assistant", "content": "done"})

    model = Gathering()
    assert len(await run(config(), ["go"] * 500, provider=model, concurrency=50)) == 500
    assert model.most == 50
