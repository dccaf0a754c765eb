"""A call's own `_meta`, and the one pipeline that tools, resources and prompts share."""

import pytest

import ferrule
from support import config, puppet

META = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", "example.com/tenant": {"id": 7}}


@pytest.mark.parametrize("era", ["-32601", "modern"])
def test_meta_goes_with_its_own_request_and_no_other(era):
    with ferrule.connect_sync(config(p=puppet(f"--discover={era}"))) as session:
        session.call("p__echo", meta=META)
        session.call("p__count", {"to": 1}, meta=META, on_progress=lambda progress: None)
        session.list_prompts("p", meta=META)
        *carrying, plain = [each["params"]["_meta"] for each in session.call("p__about").structured["received"][-4:]]
    assert all(META.items() <= meta.items() for meta in carrying)
    assert META.keys().isdisjoint(plain)
    assert carrying[0].keys() - META.keys() == plain.keys()


@pytest.mark.parametrize(
    ("meta", "complaint"),
    [
        ({"progressToken": 1}, "progressToken"),
        ({"io.modelcontextprotocol/clientCapabilities": {}}, "clientCapabilities"),
        ({"when": object()}, "no type for object"),
        (["a"], "must be a mapping"),
    ],
)
async def test_meta_that_cannot_be_sent_is_refused(meta, complaint):
    async with ferrule.connect(config(p=puppet())) as session:
        with pytest.raises(ferrule.UsageError, match=complaint):
            await session.call("p__echo", meta=meta)
        with pytest.raises(ferrule.UsageError, match=complaint):
            await session.read_resource("p", "a://b", meta=meta)


def test_every_kind_of_request_is_observed_and_none_can_pass_for_a_tool():
    events = []
    with ferrule.connect_sync(config(p=puppet()), on_event=events.append) as session:
        session.call("p__echo")
        session.list_resources("p")
        with pytest.raises(ferrule.RpcError):
            session.get_prompt("p", "none")
        with pytest.raises(ferrule.UnknownToolError):
            session.call("p:resources/list")
    calls = [(event.tool, event.details["outcome"]) for event in events if event.kind == "call"]
    assert calls == [("p__echo", "ok"), ("p:resources/list", "ok"), ("p:prompts/get", "RpcError")]
