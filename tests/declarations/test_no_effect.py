"""A setting of ferrule's own formats is obeyed, refused, or pointed out by `check`."""

import pytest

from ferrule._policy.authority import Authority, Requirement

SERVER = "command: x"


@pytest.mark.parametrize(
    ("grants", "outcome"),
    [
        ("{'mcp.call:*': true, 'mcp.call:a': false}", "deny"),
        ("{'mcp.call:a': {scope: core, requires_approval: true}}", "prompt"),
        ("{'mcp.call:a': {enabled: false}}", "not granted"),
        ("{'mcp.call:*': false, 'mcp.call:a': {requires_approval: false}}", "auto"),
        ("{'mcp.call:*': true, 'mcp.call:b': false}", "auto"),
    ],
)
def test_a_grants_exception_holds(load, grants, outcome):
    authority = Authority.from_files(load({"agent.yaml": f"capabilities: {{defaults: {grants}}}"}))
    rule = Requirement("mcp.call:a", needs_grant=True)
    assert (authority.policy("a__write", rule) if authority.allows(rule) else "not granted") == outcome


@pytest.mark.parametrize(
    ("manifest", "says"),
    [
        ("slots: {soul: me.md}", "slots.soul: there is no such file"),
        ("slots: {mcp: servres}", "the servers in agent/mcp are not loaded"),
        ("runtime: {surface_root: agnet}", "the servers in agent/mcp are not loaded"),
        ("model: {name: a, model_name: b}", "model_name says otherwise"),
        ("model: {options: {n: 1}, model_options: {n: 2}}", "model_options says otherwise"),
        ("tools: {exclude: [write]}", "belongs under tools in a server's declaration"),
        ("agent: {defaults: {a: true}}", "belongs under capabilities"),
        ("capabilities: {defaults: {'mcp.call:*': {requires_approval: true}}}", "a wildcard cannot be an exception"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(problems, manifest, says):
    (problem,) = problems({"agent.yaml": manifest, "agent/mcp/a.yaml": SERVER})
    assert says in problem


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("agent.yaml", "slots: {mcp: servers}", "no YAML server is declared"),
        ("agent.yaml", "instructions: Be brief.", "instructions: has no effect"),
        ("agent.yaml", "runtime: {workspace: here}", "runtime.workspace: has no effect"),
        ("agent.yaml", "capabilities: {defaults: {'tool.call:a': {max_calls_per_turn: 1}}}", "max_calls_per_turn"),
        ("agent/mcp/a.yaml", "command: x\nheaders: {A: b}", "no use for headers"),
        ("agent/mcp/a.yaml", "command: x\nenv: {A: '${process.env.A}'}", "is sent as it is written"),
        ("connections/a.toml", 'kind = "mcp-stdio"\ncommand = "x"\ntools.block = ["rm*"]', "not a wildcard"),
    ],
)
def test_what_other_hosts_tolerate_loads_with_a_note(load, name, text, says):
    (note,) = load({name: text}).notes
    assert says in note.message


def test_demiurges_own_settings_draw_no_note(load):
    manifest = """
    schema_version: 1
    runtime: {surface_root: agent, workspace: null}
    slots: {soul: agent/SOUL.md, mcp: agent/mcp, skills: agent/skills}
    tools: {toolsets: [coding]}
    capabilities:
      defaults:
        network.fetch: {requires_approval: true}
        mcp.call:docs: {scope: core}
    """
    declared = load({"agent.yaml": manifest})
    assert (declared.notes, Authority.from_files(declared).blocks) == ((), ())
