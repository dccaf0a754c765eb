import os
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ferrule
from ferrule._config import Source
from ferrule._config.launch import Resolver, input_ids
from ferrule._config.options import HostOptions
from ferrule._config.variables import FullExpander

PIECES = [*"${}~/\\:-é ", "${", "$${", "~/", "PATH", "${PATH}", "$PATH", "{env:PATH}", "${process.env.PATH}"]
PIECES += ["env:", "input:", "${input:a}", "${AGENT_DIR}", "${$}", "${~}", "${/}", "${X:-"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
texts |= st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
seeded = settings(max_examples=400, deadline=None, derandomize=True, database=None)


@seeded
@given(texts)
@example("$${")
@example("$$${PATH}")
@example("~/x")
@example("~")
def test_any_text_reaches_the_server_unchanged(text):
    value = ferrule.literal(text)
    (spec,) = Source({"s": {"command": "${PYTHON}", "args": [value], "env": {"VALUE": value}}}).load().servers
    launch = Resolver(Path.cwd(), HostOptions()).resolve(spec, confine_cwd=False)
    assert (launch.args, launch.env["VALUE"]) == ((text,), text)
    seen = Resolver(Path.cwd(), HostOptions()).preview(spec, confine_cwd=False)
    assert ("reads: " in seen.summary, input_ids(spec)) == (False, ())


@seeded
@given(texts, texts)
@example("$", "{PATH}")
def test_literals_can_be_joined_to_each_other_and_to_references(first, second):
    expand = FullExpander(Path("root"), Path(), {})
    joined = ferrule.literal(first) + ferrule.literal(second) + "${AGENT_DIR}"
    assert (expand.path(joined), expand.values) == (f"{first}{second}root", [])


@pytest.mark.parametrize(
    ("written", "meant"),
    [("$${PATH}", "${PATH}"), ("$$${PATH}", "$${PATH}"), ("${UNSET:-$${PATH}}", "${PATH}"), ("a$$b", "a$$b")],
)
def test_a_second_dollar_escapes_a_reference(written, meant):
    assert FullExpander(Path(), Path(), {}).text(written) == meant


def test_a_users_token_cannot_name_the_services_variable():
    headers = {"Authorization": "Bearer " + ferrule.literal("${PATH}"), "X-Own": "${PATH}"}
    (spec,) = Source({"s": {"url": "https://a.test", "headers": headers}}).load().servers
    launch = Resolver(Path.cwd(), HostOptions()).resolve(spec, confine_cwd=False)
    assert launch.headers == {"Authorization": "Bearer ${PATH}", "X-Own": os.environ["PATH"]}
