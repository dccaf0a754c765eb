"""Eras, and what can go wrong before the first call."""

import json

import pytest

import ferrule
from support import config, puppet, servers, write

META = "io.modelcontextprotocol/"


def methods(seen):
    return [message.get("method") for message in seen["received"]]


async def test_a_modern_server_gets_no_handshake_and_meta_on_every_request(start, about):
    seen = await about(await start("--discover=modern"))
    assert "initialize" not in methods(seen)
    assert "subscriptions/listen" in methods(seen)
    for message in seen["received"]:
        assert message["params"]["_meta"][META + "protocolVersion"] == "2026-07-28"
        assert message["params"]["_meta"][META + "clientCapabilities"] == {}


@pytest.mark.parametrize("answer", ["-32601", "-32602", "-32600", "0", "ignore", "null-id", "legacy-result"])
async def test_a_legacy_server_is_initialised_whatever_it_makes_of_the_probe(start, about, answer):
    seen = await about(await start(f"--discover={answer}"))
    sent = [method for method in methods(seen) if method != "notifications/cancelled"]
    assert sent == ["server/discover", "initialize", "notifications/initialized", "tools/list", "tools/call"]
    assert methods(seen)[2] == "notifications/initialized"
    assert META not in json.dumps(seen["received"][1:])


async def test_a_server_that_dies_of_the_probe_is_started_again_and_never_probed_after(start, about, tmp_path):
    session = await start("--discover=die", f"--mark={tmp_path / 'starts'}")
    with pytest.raises(ferrule.ServerLostError):
        await session.call("p__crash")
    assert methods(await about(session))[0] == "initialize"
    assert len((tmp_path / "starts").read_text().split()) == 3


async def test_a_modern_server_that_starts_slowly_is_still_modern(start):
    session = await start("--discover=modern", "--slow=1.3")
    assert servers(session)["p"].link.modern
    assert (await session.call("p__echo", {"text": "hi"})).text == "hi"


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18"])
async def test_the_server_may_pick_an_older_version(start, version):
    assert servers(await start(f"--version={version}"))["p"].link.version == version


@pytest.mark.parametrize("flag", ["--discover=future", "--version=2099-01-01"])
async def test_no_shared_version_names_both_sides(start, flag):
    [diagnostic] = (await start(flag)).diagnostics
    assert "2099-01-01" in diagnostic.message
    assert "2026-07-28" in diagnostic.message


@pytest.mark.parametrize("banner", ["Server ready\n", "no newline", "\ufeff", '{"level":"info"}\n', "[INFO] up\r\n\n"])
async def test_a_banner_is_skipped(start, banner):
    assert (await (await start(f"--banner={banner}")).call("p__echo", {"text": "hi"})).text == "hi"


async def test_a_silent_server_times_out_showing_its_banner(start, home):
    session = await start("--banner=Usage: serve --stdio\n", "--slow=60", keys={"connect_timeout_seconds": 1.5})
    [diagnostic] = session.diagnostics
    assert "connect_timeout_seconds" in diagnostic.message
    assert "Usage: serve --stdio" in diagnostic.message
    assert "[p stdout] Usage: serve --stdio" in (home / "logs" / "mcp-stderr.log").read_text()


async def test_an_exit_at_startup_is_reported_with_status_and_stderr_and_spares_its_peer():
    async with ferrule.connect(config(bad=puppet("--exit=no database"), good=puppet())) as session:
        [diagnostic] = session.diagnostics
        assert (diagnostic.server, diagnostic.error.exit_status, diagnostic.error.stderr) == ("bad", 1, "no database")
        assert (await session.call("good__echo", {"text": "hi"})).text == "hi"
        with pytest.raises(ferrule.ConnectError, match="no database"):
            await session.call("bad__echo")


async def test_a_toml_server_that_fails_fails_the_load_naming_its_command(tmp_path):
    script = write(tmp_path / "broken-server", "#!/bin/sh\nexit 7\n")
    script.chmod(0o755)
    write(tmp_path / "connections" / "a.toml", f'kind = "mcp-stdio"\ncommand = "{script}"\n')
    with pytest.raises(ferrule.ConnectError, match="broken-server") as caught:
        await ferrule.connect(tmp_path)
    assert caught.value.exit_status == 7


async def test_a_file_that_cannot_be_executed_is_a_diagnostic(tmp_path):
    script = write(tmp_path / "server", "#!/no/such/interpreter\n")
    script.chmod(0o755)
    async with ferrule.connect(config(p={"command": str(script)})) as session:
        assert f"cannot start {script}" in session.diagnostics[0].message


async def test_a_child_gets_the_allowlist_and_what_is_declared(start, about, monkeypatch, tmp_path):
    for name, value in {"CANARY": "1", "PASSED": "2", "SOURCE": "3", "SSL_CERT_FILE": "/ca.pem"}.items():
        monkeypatch.setenv(name, value)
    seen = await about(await start(keys={"env": {"MINE": "${SOURCE}"}}, pass_env=["PASSED"], workspace=tmp_path))
    assert {"PASSED": "2", "MINE": "3", "SSL_CERT_FILE": "/ca.pem"}.items() <= seen["env"].items()
    assert not {"CANARY", "SOURCE", "FERRULE_HOME"} & seen["env"].keys()
    assert seen["cwd"] == str(tmp_path)
