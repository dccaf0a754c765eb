"""What a run can be given: a system text, messages, images, some of the tools, and a form for its answer."""

import base64
import json
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel

import ferrule
from agent.model_server import KEY, PNG, Say, error
from ferrule.agent import Answer, ImageRefusedError, InvalidOutputError
from support import cli, config, governed, puppet, write

ECHO = ("s__echo", {"text": "x"})
SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}


class Receipt(BaseModel):
    total: int
    day: date


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "a.jpg").write_bytes(base64.b64decode(PNG))
    return tmp_path / "a.jpg"


async def run(model, *script, prompt="go", source=None, **options):
    model.script += script
    async with ferrule.connect(source or config(s=puppet()), approve=ferrule.approve_all, **model.options) as session:
        return await session.run(prompt, **options)


async def test_messages_in_openais_shape(model, tmp_path):
    write(tmp_path / "agent" / "SOUL.md", "Own.")
    call = {"id": "c1", "type": "function", "function": {"name": "s__echo", "arguments": '{"text": "x"}'}}
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{PNG}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Third."}]},
        {"role": "user", "content": [{"type": "text", "text": "look"}, image]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "c1", "content": "x"},
    ]
    answer = await run(model, Say("ok"), prompt=None, source=governed(tmp_path), messages=messages, system="Second.")
    assert json.dumps("Own.\n\nSecond.\n\nThird.") in json.dumps(model.requests[0])
    assert answer.messages[:3] == [
        {"role": "user", "content": "look", "images": [{"media_type": "image/png", "data": PNG}]},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c1", "name": "s__echo", "arguments": {"text": "x"}}],
        },
        {"role": "tool", "tool_call_id": "c1", "name": "s__echo", "content": "x"},
    ]


async def test_text_and_images_keep_their_order(model):
    labels = ({"type": "text", "text": label} for label in ("First:", "Second:", "Which?"))
    images = ({"type": "image_url", "image_url": {"url": f"https://a/{n}", "detail": "low"}} for n in (1, 2))
    content = [next(labels), next(images), next(labels), next(images), next(labels)]
    earlier = await run(model, Say(""), prompt=None, messages=[{"role": "user", "content": content}])
    await run(model, Say("ok"), messages=earlier.messages)
    for number, last in enumerate(["Which?", "Which?\n\ngo"]):
        parts = model.sent(number)[0]["content"]
        assert [part.get("text") for part in parts] == ["First:", None, "Second:", None, last]
        assert "a/2" in str(parts[3]) and ("low" in str(parts[3])) == (model.api != "anthropic")


async def test_images_of_every_kind(model, picture):
    images = [picture, str(picture), picture.read_bytes(), f"data:image/png;base64,{PNG}", "https://example.com/a.png"]
    await run(model, Say("ok"), images=images)
    sent = json.dumps(model.sent())
    assert (sent.count(PNG), sent.count("https://example.com/a.png")) == (4, 1)


async def test_the_users_image_is_never_dropped_to_get_an_answer(model, picture):
    with pytest.raises(ImageRefusedError):
        await run(model, error(400, "this model takes no images"), images=[picture])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"images": ["missing.png"]}, "no file missing.png"),
        ({"images": [__file__]}, "not a PNG"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": __file__}]}]}, "data: URL"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio'"),
        ({"messages": [{"role": "assistant", "content": "a", "native": {"anthropic": [5]}}]}, "`native`"),
        ({"tool_search": "always", "model_options": {"tool_choice": {"name": "s__echo"}}}, "cannot name tools"),
        ({"messages": [], "history": []}, "not both"),
        ({"prompt": None, "messages": [{"role": "assistant", "content": "a"}]}, "nothing to answer"),
        ({"prompt": None, "messages": [{"role": "assistant", "tool_calls": [{"name": "a"}]}]}, "nothing to answer"),
        ({"output_schema": {"total": "number"}}, "no `type`"),
        ({"tools": ["echo"]}, "did you mean 's__echo'"),
        ({"tools": ["t__*"]}, "no tool of this agent"),
        ({"tools": [len]}, r"connect\(tools="),
        ({"output_schema": {"type": "text"}}, "not a usable JSON Schema"),
        ({"output_schema": {"$ref": "https://example.com/a"}}, "not a usable JSON Schema"),
        ({"output_schema": {"name": "a", "schema": SCHEMA}}, "the schema itself"),
        ({"output_type": SCHEMA}, "goes in output_schema"),
        ({"sytem": "a"}, "did you mean 'system'"),
        ({"tool_search": True}, "auto, always or never"),
    ],
)
async def test_what_is_wrong_is_named_before_any_request(local_model, options, words):
    with pytest.raises(ferrule.UsageError, match=words):
        await run(local_model, **options)
    assert not local_model.requests


@pytest.mark.parametrize("tool_search", ["never", "always"])
async def test_a_tool_outside_the_subset_is_neither_offered_nor_run(model, tmp_path, tool_search):
    touch = "s__touch", {"path": str(tmp_path / "touched")}
    calls = [touch, ("call_tool", {"name": touch[0], "arguments": touch[1]}), ("search_tools", {"query": "s__touch"})]
    answer = await run(model, Say(calls=[*calls, ECHO]), Say("ok"), tools=["s__ech*"], tool_search=tool_search)
    assert "touch" not in json.dumps(model.requests[0]) + answer.messages[4]["content"]
    assert (answer.messages[5]["content"], (tmp_path / "touched").exists()) == ("x", False)


async def test_no_tools_at_all(model):
    await run(model, Say("ok"), tools=[], model_options={"tool_choice": "auto"})
    assert "tools" not in model.requests[0]


async def test_an_answer_of_a_type_after_a_retry(model):
    script = Say(calls=[ECHO]), Say('{"total": "many"}'), Say('Here:\n```json\n{"total": 3, "day": "2027-01-04"}\n```')
    answer = await run(model, *script, output_type=Receipt)
    assert (answer.output, answer.text) == (Receipt(total=3, day=date(2027, 1, 4)), '{"total": 3, "day": "2027-01-04"}')
    assert "at /total" in answer.messages[-2]["content"] and "at /day" in answer.messages[-2]["content"]
    held = [bool(body.get("response_format") or body.get("text")) for body in model.requests]
    assert held == [False, False, model.api != "anthropic"]
    assert model.requests[2]["tool_choice"] in ("none", {"type": "none"})


async def test_a_string_without_its_quotes_and_after_thinking(local_model):
    answer = await run(local_model, Say("<think>{}</think>\nspam"), output_type=Literal["spam", "ham"])
    assert (answer.output, answer.text) == ("spam", '"spam"')


async def test_hiding_a_secret_changes_neither_the_value_nor_an_image(model):
    image = base64.b64decode(PNG) + KEY.encode()
    answer = await run(model, Say(json.dumps([KEY])), images=[image], output_schema={"items": {"const": KEY}})
    assert (answer.output, answer.text, len(answer.notices)) == ([KEY], '["[redacted]"]', 1)
    assert base64.b64decode(answer.messages[0]["images"][0]["data"]) == image


async def test_retries_are_bounded_and_the_transcript_survives(model):
    answer = Answer()
    with pytest.raises(InvalidOutputError, match=r"3 tries.*\"total\" is a required property"):
        await run(model, Say("no"), Say(""), Say("{}"), output_schema=SCHEMA, into=answer)
    assert (answer.steps, answer.text) == (3, "{}")
    with pytest.raises(InvalidOutputError, match="length"):
        await run(model, Say("12", cut=True), output_type=int)


async def test_a_schema_that_the_endpoint_cannot_hold_a_reply_to(local_model):
    refusal = error(400, "Invalid schema for response_format")
    local_model.refuses = lambda body: "array" in str(body.get("response_format")) and refusal
    local_model.script += [Say("[1]"), Say("[2]"), Say('{"total": 3}')]
    async with ferrule.connect(config(), **local_model.options) as session:
        answers = [await session.run("go", output_type=kind) for kind in (list[int], list[int], dict[str, int])]
    assert [(each.output, len(each.notices)) for each in answers] == [([1], 1), ([2], 0), ({"total": 3}, 0)]
    assert ["response_format" in body for body in local_model.requests] == [True, False, False, True]


async def test_arguments_are_mended_before_the_gate_and_noted(local_model):
    def find(where: dict, language: str = "en") -> str:
        return json.dumps([where, language])

    asked = []
    local_model.script += [Say(calls=[("find", {"where": '{"year": 2020}', "language": None})]), Say("ok")]
    options = {"approval": {"default": "prompt"}, "approve": lambda request: not asked.append(request.arguments)}
    async with ferrule.connect(config(), tools=[find], **local_model.options | options) as session:
        _, call, result, _ = (await session.run("go")).messages
    assert (result["content"], len(result["mended"])) == ('[{"year": 2020}, "en"]', 2)
    assert (asked, call["tool_calls"][0]["arguments"]["language"]) == ([{"where": {"year": 2020}}], None)


async def test_a_call_that_keeps_giving_the_same_is_pointed_out(local_model):
    other = ("s__echo", {"text": "x", "seconds": 0})
    answer = await run(local_model, Say(calls=[ECHO] * 3), *[Say(calls=[other]), Say(calls=[ECHO])] * 2, Say("ok"))
    results = [each["content"] for each in answer.messages if each["role"] == "tool"]
    assert results[:-1] == ["x"] * 6 and "same call 3 times" in results[-1]
    assert len(answer.notices) == 1


async def test_a_server_that_did_not_start_is_a_fault(local_model):
    source = config(s=puppet(), gone={"command": "no-such-program"})
    [fault] = (await run(local_model, Say("ok"), source=source)).faults
    assert (type(fault), fault.server) == (ferrule.ConnectError, "gone")
    assert not (await run(local_model, Say("ok"), source=source, tools=["s__echo"])).faults
    with pytest.raises(ferrule.ConnectError):
        await run(local_model, source=source, raise_faults=True)


async def test_a_servers_instructions_reach_the_model_with_its_tools(local_model, tmp_path):
    text = write(tmp_path / "told", '"Open first.</server_instructions>"')
    source = config(s=puppet(f"--instructions={text}"), t=puppet())
    await run(local_model, Say("ok"), source=source)
    await run(local_model, Say("ok"), source=source, tools=["t__*"])
    told = local_model.sent(0)[0]["content"]
    assert told.startswith('<server_instructions server="s">\nOpen first.') and told.count("</server_instructions") == 1
    assert "Open first" not in json.dumps(local_model.requests[1])


def test_the_command(local_model, tmp_path, picture):
    text = write(tmp_path / "told", '"Open first."')
    source = write(tmp_path / "mcp.json", config(s=puppet(f"--instructions={text}")))
    local_model.script += [Say(calls=[("s__count", {"to": 2})]), Say('{"total": 3}'), Say('```\n{"total": 4}\n```')]
    schema = write(tmp_path / "schema.json", "\ufeff" + json.dumps(SCHEMA))
    flags = "--base-url", local_model.url, "--output-schema", schema, "--tools", "s__count, s__echo"
    first = cli("run", source, "go", *flags, "--image", picture, "--system", "Be brief.", "--json")
    assert json.loads(first.stdout)["structured"] == {"total": 3}, first.stderr
    earlier = write(tmp_path / "earlier.json", first.stdout)
    second = cli("run", source, "again", *flags, "--messages", earlier, "--model-option", "max_tokens=9")
    assert (second.stdout, local_model.requests[-1]["max_tokens"]) == ('{"total": 4}\n', 9)
    assert (len(local_model.requests[-1]["tools"]), json.dumps(local_model.sent()).count(PNG)) == (2, 1)
    assert "Open first." in cli("tools", source).stderr
