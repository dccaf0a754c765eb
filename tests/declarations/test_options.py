import pickle
from dataclasses import fields
from pathlib import Path
from uuid import uuid4

import pytest

from ferrule._config import ApprovalBlock
from ferrule._config.options import Endpoint, HostOptions, Limits, load_options
from ferrule._core import scrub
from ferrule.errors import DeclarationError, UsageError


def test_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_HOME", str(tmp_path))
    assert load_options(proxy=None, limits=None) == HostOptions(home=tmp_path, workspace=Path.cwd())


def test_keywords_win_but_approval_blocks_both_bind(folder):
    text = """
    max_discovery: 8
    allow_private: localhost:8000
    ca_bundle: ca.pem
    resolve: {a.test: 192.0.2.1}
    limits: {max_tools: 5, max_steps: 6}
    approval: {default: prompt}
    providers:
      local: {api: anthropic, base_url: "http://localhost:1", api_key_env: LOCAL_KEY}
    """
    home = folder({"config.yaml": text, "ca.pem": ""})
    options = load_options(home=home, max_discovery=2, limits={"max_steps": 7}, approval={"default": "auto"})
    assert (options.max_discovery, options.limits) == (2, Limits(max_tools=5, max_steps=7))
    assert options.approval == (ApprovalBlock("prompt"), ApprovalBlock("auto"))
    assert (options.allow_private, options.resolve) == (("localhost:8000",), {"a.test": ("192.0.2.1",)})
    assert options.ca_bundle == home / "ca.pem"
    assert options.providers == {"local": Endpoint("anthropic", "http://localhost:1", None, "LOCAL_KEY")}


def test_options_travel_and_keep_their_secrets(tmp_path):
    secret = uuid4().hex
    options = load_options(
        home=tmp_path,
        api_key=secret + "a",
        proxy=f"http://me:{secret}b@proxy.test",
        providers={"p": Endpoint(api_key=secret + "c")},
        approval=ApprovalBlock(tools={"rm": "deny"}),
        limits=Limits(max_tools=1),
    )
    assert secret not in repr(options) + scrub(f"{secret}a {secret}b {secret}c")
    assert pickle.loads(pickle.dumps(options)) == options
    assert load_options(**{field.name: getattr(options, field.name) for field in fields(options)}) == options


@pytest.mark.parametrize(
    ("keywords", "says"),
    [
        ({"allow_privat": None}, "did you mean 'allow_private'"),
        ({"allow_private": True}, "must be text"),
        ({"allow_private": "http://localhost"}, "without http://"),
        ({"max_discovery": 0}, "1 or more"),
        ({"limits": {"max_json_depth": 201}}, "from 1 to 200"),
        ({"limits": {"max_tool": 1}}, "did you mean 'max_tools'"),
        ({"resolve": {"a.test": "b.test"}}, "IP address"),
        ({"workspace": "/no/such/place"}, "there is no folder"),
        ({"approval": {"default": "never"}}, "auto, prompt or deny"),
    ],
)
def test_a_bad_keyword(tmp_path, keywords, says):
    with pytest.raises(UsageError, match=says):
        load_options(home=tmp_path, **keywords)


def test_a_bad_file(folder):
    with pytest.raises(DeclarationError, match=r"config\.yaml:2: aproval: unknown key; did you mean 'approval'"):
        load_options(home=folder({"config.yaml": "model: m\naproval: {}"}))
