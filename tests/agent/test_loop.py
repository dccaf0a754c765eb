import asyncio
import json
import subprocess
import sys

import pytest

import ferrule
from agent.model_server import Say
from ferrule import CallTimeoutError, DeclarationError, DeniedError, ServerLostError
from ferrule.agent import Answer, Completion, StepLimitError, Usage
from ferrule.agent._fake import FakeProvider
from support import ROOT, backend, cli, config, governed, puppet, write

CALC = ROOT / "examples" / "calc"


def calling(*calls):
    return {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in calls]}


def scripted(*steps, source=None, **options):
    options = {"approve": ferrule.approve_all, "provider": FakeProvider(steps), **options}
    return ferrule.connect(source or config(s=puppet()), **options)


def results(answer):
    return [message for message in answer.messages if message["role"] == "tool"]


async def received(session, method):
    messages = (await session.call("s__about")).structured["received"]
    return [message for message in messages if message.get("method") == method]


async def test_concurrent_runs_each_hear_the_whole_script():
    async with ferrule.connect(CALC, provider="fake") as session:
        answers = await asyncio.gather(*(session.run("6 * 7?") for _ in range(20)))
    assert {(answer.output, answer.steps, len(answer.messages)) for answer in answers} == {("42", 2, 4)}


async def test_history_carries_on_through_json():
    async with scripted({"content": "one"}, calling(("s__echo", {"text": "two"}))) as session:
        first = await session.run("a")
        second = await session.run("b", history=json.loads(json.dumps(first.messages)))
    assert (first.output, second.output, second.steps) == ("one", "two", 2)
    assert second.messages[:2] == first.messages


@pytest.mark.parametrize("arguments", ['{"text": ', "[1]", '"x"', '{"text": NaN}', '{"a":' * 150 + "1" + "}" * 150, 7])
async def test_malformed_arguments_go_back_to_the_model(arguments):
    async with scripted(calling(("s__echo", arguments))) as session:
        answer = await session.run("go")
        assert len(await received(session, "tools/call")) == 1  # the question itself
    assert results(answer)[0]["is_error"] and "valid JSON object" in answer.output
    assert not answer.faults


async def test_mistakes_of_the_model_or_the_tool_are_no_faults():
    failing = {"value": {"isError": True, "content": [{"type": "text", "text": "no such file"}]}}
    refusing = {"data": '{"jsonrpc":"2.0","id":@ID,"error":{"code":-32602,"message":"bad params"}}\n'}
    async with scripted(calling(("echo", {}), ("s__result", failing), ("s__raw", refusing))) as session:
        answer = await session.run("go")
    for result, words in zip(results(answer), ["did you mean s__echo", "no such file", "bad params"], strict=True):
        assert result["is_error"] and words in result["content"]
    assert not answer.faults


@pytest.mark.parametrize(
    ("tool", "keys", "kind"),
    [
        ("s__crash", {}, ServerLostError),
        ("s__hang", {"timeout_seconds": 0.05}, CallTimeoutError),
        ("s__echo", {"approval_policy": "deny"}, DeniedError),
    ],
)
async def test_faults_reach_both_the_model_and_the_caller(tmp_path, tool, keys, kind):
    async with scripted(calling((tool, {})), source=governed(tmp_path, s=puppet(**keys))) as session:
        answer = await session.run("go")
        assert results(answer)[0]["is_error"]
        assert list(map(type, answer.faults)) == [kind]

        partial = Answer()
        with pytest.raises(kind):
            await session.run("go", raise_faults=True, into=partial)
        assert (partial.steps, len(partial.messages)) == (1, 2)


async def test_calls_of_one_step_run_together():
    meeting = asyncio.Barrier(2)

    async def meet(name: str) -> str:
        await asyncio.wait_for(meeting.wait(), 20)
        return name

    async with scripted(calling(("meet", {"name": "a"}), ("meet", {"name": "b"})), tools=[meet]) as session:
        answer = await session.run("go")
    assert [result["content"] for result in results(answer)] == ["a", "b"]
    assert len({result["tool_call_id"] for result in results(answer)}) == 2


async def test_a_serial_server_gets_calls_in_the_models_order(tmp_path):
    calls = [("s__echo", {"text": str(n)}) for n in range(8)]
    async with scripted(calling(*calls), source=governed(tmp_path, s=puppet())) as session:
        await session.run("go")
        sent = [message["params"]["arguments"] for message in await received(session, "tools/call")]
    assert sent[:8] == [arguments for _, arguments in calls]


@pytest.mark.parametrize("hanging", [1, 3])
async def test_cancelling_a_run_cancels_its_calls(hanging):
    async with scripted(calling(*[("s__hang", {})] * hanging)) as session:
        run = asyncio.ensure_future(session.run("go"))
        while sum(each["params"]["name"] == "hang" for each in await received(session, "tools/call")) < hanging:
            await asyncio.sleep(0.01)
        run.cancel()
        await asyncio.wait([run])
        async with asyncio.timeout(20):
            while len(cancelled := await received(session, "notifications/cancelled")) < hanging:
                await asyncio.sleep(0.01)
    assert run.cancelled() and len(cancelled) == hanging


@pytest.mark.parametrize(("declared", "allowed", "words"), [(2, 5, "max_model_steps"), (5, 2, "--limit")])
async def test_the_lower_step_limit_holds(tmp_path, declared, allowed, words):
    agent = governed(tmp_path, manifest={"runtime": {"max_model_steps": declared}}, s=puppet())
    async with scripted(*[calling(("s__echo", {}))] * 9, source=agent, limits={"max_steps": allowed}) as session:
        with pytest.raises(StepLimitError, match=f"after 2 steps.*{words}"):
            await session.run("go")


async def test_a_long_result_is_cut_for_the_model_and_kept_for_the_caller(local_model):
    text = "start " + "😀" * 5000 + " end"
    local_model.script += [Say(calls=[("s__echo", {"text": text})]), Say("ok")]
    async with ferrule.connect(config(s=puppet()), limits={"max_result_chars": 100}, **local_model.options) as session:
        answer = await session.run("go")
    sent = local_model.requests[1]["messages"][-1]
    assert sent["content"].startswith("start") and sent["content"].endswith("end") and len(json.dumps(sent)) < 1500
    assert "4,910 of 5,010 characters" in sent["content"]
    assert results(answer)[0]["full_content"] == text


async def test_secrets_reach_neither_the_model_nor_the_transcript(local_model, tmp_path):
    secret = 'loop-"secret"-12345'
    listing = [{"name": "about", "description": secret, "inputSchema": {"properties": {"k": {"default": secret}}}}]
    tools = write(tmp_path / "tools.json", listing)
    agent = governed(tmp_path / "agent", s=puppet(f"--tools={tools}", env={"API_TOKEN": secret}))
    local_model.script += [Say(calls=[("s__about", {})]), Say(secret)]
    async with ferrule.connect(agent, approve=ferrule.approve_all, **local_model.options) as session:
        answer = await session.run("go", history=[{"role": "assistant", "content": secret}])
    assert '"API_TOKEN":"[redacted]"' in results(answer)[0]["content"]
    assert "-12345" not in json.dumps([local_model.requests, answer.messages, answer.output])


async def test_a_provider_of_ones_own_sees_the_tools_of_the_moment():
    class Lister:
        async def complete(self, request):
            names = " ".join(tool["name"] for tool in request.tools)
            return Completion({"role": "assistant", "content": names}, Usage(3, 4))

    async with ferrule.connect(CALC, provider=Lister()) as session:
        first = await session.run("go")
        backend(session).registry.publish({"add": session.tools[0]})
        fewer = await session.run("go")
    assert (first.output, first.usage.total_tokens, fewer.output) == ("add multiply divide", 7, "add")


async def async_watcher(event):
    pass


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"history": "hello"}, "not str"),
        ({"history": Answer()}, "not Answer"),
        ({"history": [{"role": "assistant"}]}, r"history\[0\].*`content`"),
        ({"history": [{"role": "human", "content": "a"}]}, "`role`"),
        ({"history": [{"role": "tool", "content": "a"}]}, "`tool_call_id`"),
        ({"history": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": {}}]}]}, "`name`"),
        ({"watch": async_watcher}, "plain function"),
        ({"into": Answer(messages=[{"role": "user", "content": "a"}])}, "new Answer"),
    ],
)
async def test_a_wrong_keyword_is_explained(tmp_path, options, words):
    async with scripted(source=tmp_path, tools=[results]) as session:
        with pytest.raises(ferrule.UsageError, match=words):
            await session.run("a", **options)


async def test_a_provider_of_ones_own_may_leave_arguments_as_json():
    class Relay:
        async def complete(self, request):
            if (last := request.messages[-1])["role"] == "tool":
                return Completion({"role": "assistant", "content": last["content"]})
            call = {"id": None, "name": "s__echo", "arguments": '{"text": "hi"}'}
            return Completion({"role": "assistant", "content": "", "tool_calls": [call]})

    async with scripted(provider=Relay()) as session:
        answer = await session.run("a")
    assert (answer.output, answer.messages[2]["tool_call_id"]) == ("hi", "call_1_0")


async def test_a_subagent_does_not_replay_its_parents_script(tmp_path):
    write(tmp_path / "subagents" / "child" / "agent.yaml", {"model": {"fake_script": "own.json"}})
    write(tmp_path / "subagents" / "child" / "own.json", [{"content": "from the child"}])
    script = write(tmp_path / "script.json", [calling(("child", {"prompt": "hi"}))])
    async with ferrule.connect(tmp_path, fake_script=script) as session:
        assert (await session.run("go")).output == "from the child"


@pytest.mark.parametrize(
    ("script", "words"),
    [("[{", "not valid JSON"), ("{}", "JSON list"), ("[{}, 3]", "step 2"), ('[{"toolcalls": []}]', "'tool_calls'")],
)
def test_a_bad_script_is_explained(tmp_path, script, words):
    with pytest.raises(DeclarationError, match=words):
        FakeProvider.from_file(write(tmp_path / "script.json", script))


def test_run_prints_only_the_answer_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "run", CALC, "6 * 7?", "--provider", "fake"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stdout) == (0, "42\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ferrule.agent._fake" in imported
    assert not imported & {"pydantic", "rich", "prompt_toolkit", "sqlite3", "ferrule.agent._apis.remote"}


def test_the_fake_provider_is_never_chosen_silently(tmp_path, local_model):
    done = cli("run", CALC, "6 * 7?")
    assert (done.returncode, done.stdout) == (2, "") and "--provider" in done.stderr

    write(tmp_path / "agent.yaml", {"model": {"provider": "fake"}})
    local_model.script.append(Say("a real answer"))
    assert cli("run", tmp_path, "hi", "--base-url", local_model.url).stdout == "a real answer\n"


def test_run_takes_stdin_and_a_script_as_editors_save_it(tmp_path):
    script = tmp_path / "script.json"
    script.write_bytes('\ufeff[\r\n// a comment\r\n{"content": "\\u001b[2Jhi"},\r\n]'.encode())
    assert cli("run", CALC, "x", "--fake-script", script).stdout == "\\x1b[2Jhi\n"
    record = json.loads(cli("run", CALC, "-", "--fake-script", script, "--json", input="from stdin").stdout)
    assert [message["content"] for message in record["messages"]] == ["from stdin", record["output"]]
