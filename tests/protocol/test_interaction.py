"""Progress, list changes and elicitation, against the official SDK's server in both eras."""

import asyncio
import threading
import uuid

import pytest

import ferrule
from ferrule import Progress
from support import config, servers, until

QUESTION = {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {}}}


def names(session):
    return {tool.name for tool in session.tools}


async def test_each_call_gets_its_own_progress_in_order(either_era):
    heard = {to: [] for to in (1, 3, 20)}
    async with ferrule.connect(config(s=either_era)) as session:
        await asyncio.gather(*(session.call("s__count", {"to": to}, on_progress=heard[to].append) for to in heard))
    assert heard == {to: [Progress(step, to, f"step {step}") for step in range(1, to + 1)] for to in heard}


def test_a_blocking_call_hears_progress_and_questions(either_era):
    heard = []
    with ferrule.connect_sync(config(s=either_era), elicit=lambda question: {"name": "Ada"}) as session:
        session.call("s__count", {"to": 2}, on_progress=heard.append)
        assert [each.progress for each in heard] == [1, 2]
        assert session.call("s__book").text == "Ada x2"


async def test_a_tool_added_by_the_very_first_call_appears(either_era):
    name = f"t{uuid.uuid4().hex}"
    async with ferrule.connect(config(s=either_era)) as session:
        await session.call("s__grow", {"name": name})
        await until(lambda: f"s__{name}" in names(session))
        assert (await session.call(f"s__{name}")).text == name


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [({"name": "Ada"}, "Ada x2"), ({"name": "Ada", "seats": 5}, "Ada x5"), (False, "decline"), (None, "cancel")],
)
async def test_a_form_is_answered_on_the_callers_loop_with_defaults_filled_in(either_era, answer, outcome):
    asked = []

    async def elicit(question):
        asked.append((question.server, question.message, list(question.schema["properties"]), threading.get_ident()))
        return answer

    async with ferrule.connect(config(s=either_era), elicit=elicit) as session:
        assert (await session.call("s__book")).text == outcome
    assert asked == [("s", "Who is coming?", ["name", "seats"], threading.get_ident())]


async def test_questions_in_several_rounds_stay_with_their_calls(either_era):
    guests = iter(range(8))

    def elicit(question):
        if question.message == "Who is coming?":
            return {"name": str(next(guests))}
        return {"sure": question.message in ("Really 1?", "Really 2?")}

    async with ferrule.connect(config(s=either_era), elicit=elicit) as session:
        results = await asyncio.gather(*(session.call("s__book_carefully") for _ in range(8)))
    assert sorted(result.text for result in results) == ["sure: False"] * 6 + ["sure: True"] * 2


async def test_all_of_it_over_stdio(over_stdio):
    heard = []
    answers = iter([{"name": "Ada"}, {"sure": True}])
    async with ferrule.connect(config(s=over_stdio), elicit=lambda question: next(answers)) as session:
        assert servers(session)["s"].link.modern == ("modern" in over_stdio["args"])
        counted = await session.call("s__count", {"to": 3}, on_progress=heard.append)
        assert ([each.progress for each in heard], counted.schema_error) == ([1, 2, 3], None)
        assert (await session.call("s__book_carefully")).text == "sure: True"
        await session.call("s__grow", {"name": "late"})
        await until(lambda: "s__late" in names(session))
        assert (await session.read_resource("s", "greeting://Ada"))[0]["text"] == "Hello, Ada"


async def test_without_a_callback_the_capability_is_not_declared(either_era):
    async with ferrule.connect(config(s=either_era)) as session:
        with pytest.raises(ferrule.RpcError, match=r"(?i)elicit"):
            await session.call("s__book")


@pytest.mark.parametrize("elicit", [lambda question: 1 / 0, lambda question: "yes"])
async def test_a_faulty_callback_fails_only_its_call_and_is_named(either_era, elicit, recwarn):
    async with ferrule.connect(config(s=either_era), elicit=elicit) as session:
        with pytest.raises(ferrule.FerruleError, match=r"elicit|failed to answer") as caught:
            await session.call("s__book")
        told = " ".join([str(caught.value), *(str(warning.message) for warning in recwarn)])
        assert "ZeroDivisionError" in told or "must return a mapping" in told
        assert not (await session.call("s__count", {"to": 1})).is_error


async def test_a_timeout_withdraws_the_question(either_era):
    withdrawn = asyncio.Event()

    async def elicit(question):
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    async with ferrule.connect(config(s=either_era), elicit=elicit) as session:
        with pytest.raises(ferrule.CallTimeoutError):
            await session.call("s__book", timeout=0.5)
        await asyncio.wait_for(withdrawn.wait(), 20)


async def test_a_url_is_passed_on_and_accepted_without_content(canned):
    request = {"method": "elicitation/create", "params": {"mode": "url", "message": "Pay", "url": "https://pay.test/1"}}
    server = canned({"tools/list": {"tools": [{"name": "pay"}]}, "tools/call": needs({"k": request}, echo=True)})
    asked = []
    async with ferrule.connect(config(s=server), elicit=lambda question: asked.append(question) or True) as session:
        assert (await session.call("s__pay")).structured == {"k": {"action": "accept"}}
    assert [(each.mode, each.url) for each in asked] == [("url", "https://pay.test/1")]


def needs(requests, **more):
    return {"resultType": "input_required", "inputRequests": requests, **more}


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (needs({"k": QUESTION}), ferrule.ProtocolError, "after 10 rounds"),
        (needs({"k": {"method": "sampling/createMessage"}}), ferrule.RpcError, "does not offer sampling"),
        ({"resultType": "task"}, ferrule.ProtocolError, "unknown resultType task"),
    ],
)
async def test_what_cannot_be_answered_is_a_clear_error(canned, reply, error, words):
    server = canned({"tools/list": {"tools": [{"name": "ask"}]}, "tools/call": reply})
    async with ferrule.connect(config(s=server), elicit=lambda question: True) as session:
        with pytest.raises(error, match=words):
            await session.call("s__ask")
