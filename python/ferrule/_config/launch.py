"""From a declaration to what will run, in two steps, because no variable may be read before approval.

`preview` is what the approver is shown. `resolve` follows approval; where a variable decided the executable, the
working directory or the host (`Preview.deferred`), its result has to be approved as well.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ferrule._config.entries import HTTP_URL
from ferrule._config.environment import inherited, read_env_file
from ferrule._config.options import HostOptions
from ferrule._config.redaction import remote_values, shown_args, shown_command, shown_url
from ferrule._config.spec import OAuthSpec, ServerSpec
from ferrule._config.variables import Expander, FullExpander, has_references, references, without_defaults
from ferrule._core import Secret, scrub
from ferrule._support.secrets import register, register_args
from ferrule.errors import ConnectError, DeniedError

_OAUTH_TEXTS = ("client_id", "client_secret", "private_key", "client_metadata_url", "issuer", "redirect_uri")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NO_OAUTH = OAuthSpec()


@dataclass(frozen=True, slots=True, kw_only=True)
class Preview:
    """A declaration with only its built-ins expanded."""

    command: str | None = None
    args: tuple[str, ...] = field(default=(), repr=False)
    cwd: str | None = None
    url: str | None = field(default=None, repr=False)
    #: Every environment variable that `resolve` may read.
    variables: tuple[str, ...] = ()
    #: A variable decides the executable, the working directory or the URL's host.
    deferred: bool = False
    summary: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """Exactly what to start or to connect to. Only `summary` is fit to show."""

    command: str | None = None
    args: tuple[str, ...] = field(default=(), repr=False)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    oauth: OAuthSpec = field(default=_NO_OAUTH, repr=False)
    secrets: Sequence[Secret] = field(default=(), repr=False, compare=False)
    summary: str


def input_ids(spec: ServerSpec) -> tuple[str, ...]:
    """The id of each `${input:id}` that the user has to answer."""
    return _referenced(spec, "input")


def preview(spec: ServerSpec, root: Path, options: HostOptions, *, confine_cwd: bool) -> Preview:
    """What would run, as far as that is known without reading a variable. Raises DeniedError for a `cwd` outside."""
    expand = Expander(root, options.workspace)
    variables = _referenced(spec, "name")
    if spec.url is not None:
        url = expand.text(spec.url)
        authority = re.split(r"[/?#]", without_defaults(url).replace("://", ":", 1), maxsplit=1)[0]
        summary = _summary(spec, expand, shown_url(url), None)
        return Preview(url=url, variables=variables, deferred=has_references(authority), summary=summary)

    command, search_path = expand.path(spec.command or ""), _declared_path(spec)
    cwd = expand.path(spec.cwd or "")
    deferred = any(map(has_references, (spec.command, spec.cwd, search_path)))
    if not has_references(spec.cwd):
        cwd = _working_directory(spec, cwd, options.workspace, confine_cwd)
    if not deferred:
        command = _find(spec, command, cwd, search_path and expand.text(search_path)) or command
    return Preview(
        command=command,
        args=tuple(map(expand.path, spec.args)),
        cwd=cwd,
        variables=variables,
        deferred=deferred,
        summary=_summary(spec, expand, command, cwd),
    )


def resolve(
    spec: ServerSpec,
    root: Path,
    options: HostOptions,
    *,
    confine_cwd: bool,
    inputs: Mapping[str, str] | None = None,
    seen: Preview | None = None,
) -> Launch:
    """Expand everything and make its secrets known. Raises ConnectError, or DeniedError for a `cwd` outside."""
    expand = FullExpander(root, options.workspace, inputs or {})
    unexpanded = Expander(root, options.workspace)
    if spec.url is not None:
        url, headers, oauth, secrets = _remote(spec, expand)
        summary = scrub(_summary(spec, unexpanded, shown_url(url), None))
        return Launch(url=url, headers=headers, oauth=oauth, secrets=secrets, summary=summary)

    command, cwd, env_file = (expand.path(text or "") for text in (spec.command, spec.cwd, spec.env_file))
    args = tuple(map(expand.path, spec.args))
    declared = {name: expand.text(value) for name, value in spec.env.items()}
    secrets = _account_for(spec, expand)
    search_path = next((value for name, value in declared.items() if _is_path(name)), None)
    if env_file:
        declared = _env_file(spec, os.path.join(options.workspace, env_file)) | declared
    secrets += register_args(args)
    env = inherited(options.pass_env) | declared
    for name in env.keys() & {*declared, *options.pass_env}:
        secrets += register(name, env[name])
    if "\0" in "".join((command, cwd, *args, *declared, *declared.values())):
        raise ConnectError("the command, an argument or a variable has a NUL character in it", server=spec.id)

    cwd = _working_directory(spec, cwd, options.workspace, confine_cwd)
    if not os.path.isdir(cwd):
        raise ConnectError(f"the working directory {cwd} does not exist", server=spec.id)
    executable = _find(spec, command, cwd, search_path)
    if executable is None:
        raise ConnectError(_not_found(spec, command, cwd, search_path), server=spec.id)
    if seen is not None and (seen.command, seen.cwd) == (executable, cwd):
        summary = seen.summary
    else:
        summary = _summary(spec, unexpanded, executable, cwd)
    return Launch(
        command=executable,
        args=args,
        env=env,
        secrets=secrets,
        cwd=cwd,
        summary=scrub(summary) if has_references(spec.command) or has_references(spec.cwd) else summary,
    )


def _remote(spec: ServerSpec, expand: FullExpander) -> tuple[str, dict[str, str], OAuthSpec, list[Secret]]:
    url = expand.text(spec.url or "").strip()
    headers = {name: expand.text(value).strip() for name, value in spec.headers.items()}
    oauth = spec.oauth
    if oauth != _NO_OAUTH:
        texts: dict[str, Any] = {name: expand.text(text) for name in _OAUTH_TEXTS if (text := getattr(oauth, name))}
        oauth = replace(oauth, scopes=tuple(map(expand.text, oauth.scopes)), **texts)
    secrets = _account_for(spec, expand)
    for name, value in remote_values(url, headers, oauth):
        secrets += register(name, value)
    if not HTTP_URL.match(url):
        raise ConnectError("once expanded, the url does not start with http:// or https://", server=spec.id)
    for name, value in headers.items():
        if _CONTROL.search(value):
            raise ConnectError(f"the header {name} has a line break or a control character in it", server=spec.id)
        if not value.isascii():
            raise ConnectError(f"the header {name} has a character that is not ASCII; retype it", server=spec.id)
    return url, headers, oauth, secrets


def _account_for(spec: ServerSpec, expand: FullExpander) -> list[Secret]:
    """Register the secrets among the variables that were read, and refuse to go on if any was missing."""
    secrets = [secret for name, value in expand.values for secret in register(name, value)]
    faults = []
    if expand.unset:
        faults.append(f"not set in the environment: {', '.join(dict.fromkeys(expand.unset))}")
    if expand.unanswered:
        names = ", ".join(f"${{input:{name}}}" for name in dict.fromkeys(expand.unanswered))
        faults.append(f"no value for {names}: run at a terminal to be asked, or use a ${{VARIABLE}} instead")
    if faults:
        raise ConnectError("; ".join(faults), server=spec.id)
    return secrets


def _env_file(spec: ServerSpec, path: str) -> dict[str, str]:
    if not os.path.isfile(path):
        raise ConnectError(f"the envFile {path} does not exist, or is not a file", server=spec.id)
    try:
        return read_env_file(path)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise ConnectError(f"the envFile {path} cannot be read: {reason}", server=spec.id) from None


def _referenced(spec: ServerSpec, group: str) -> tuple[str, ...]:
    texts = [spec.command, *spec.args, *spec.env.values(), spec.env_file, spec.cwd, spec.url]
    if spec.url is not None:
        texts += (*spec.headers.values(), *(getattr(spec.oauth, name) for name in _OAUTH_TEXTS), *spec.oauth.scopes)
    templates = [text for text in texts if text and "${" in text]
    return tuple({found[group]: None for found in references(templates) if found[group]}) if templates else ()


def _is_path(name: str) -> bool:
    return (name.upper() if os.name == "nt" else name) == "PATH"


def _declared_path(spec: ServerSpec) -> str | None:
    return next((value for name, value in spec.env.items() if _is_path(name)), None)


def _working_directory(spec: ServerSpec, declared: str, workspace: Path, confine: bool) -> str:
    if not declared:
        return str(workspace)
    cwd = os.path.realpath(os.path.join(workspace, declared))
    if confine and not Path(cwd).is_relative_to(workspace):
        message = f"its cwd, {cwd}, is outside the workspace {workspace}; choose one that holds it with --workspace"
        raise DeniedError(message, server=spec.id)
    return cwd


def _anchored(spec: ServerSpec, command: str, cwd: str) -> str:
    """A command with a directory in it as an absolute path; a bare name as it is."""
    if os.path.isabs(command) or not os.path.dirname(command):
        return command
    return str(Path(os.getcwd() if spec.command_from_process_dir else cwd, command))


def _find(spec: ServerSpec, command: str, cwd: str, search_path: str | None) -> str | None:
    """The executable's absolute path. Symlinks are kept: a virtual environment's python is one."""
    found = shutil.which(_anchored(spec, command, cwd), path=search_path)
    if found is None and spec.command_from_process_dir:
        found = shutil.which(os.path.join(os.getcwd(), command))
    return found if found is None or os.path.isabs(found) else os.path.abspath(found)


def _not_found(spec: ServerSpec, command: str, cwd: str, search_path: str | None) -> str:
    path = _anchored(spec, command, cwd)
    shown = shown_command(command)
    if os.path.exists(path) and os.path.dirname(path):
        return f"the command {shown!r} is not an executable file; make it one, or run it through its interpreter"
    first, *rest = command.split() or [""]
    if rest and (not os.path.dirname(first) or _find(spec, first, cwd, search_path)):
        return f"command not found: {shown!r}; no shell is used, so keep {first!r} and move the rest into args"
    if os.path.dirname(command):
        return f"command not found: {shown!r}; looked for {shown_command(path)}"
    where = "the PATH that it declares" if search_path is not None else f"PATH ({os.environ.get('PATH', os.defpath)})"
    return f"command not found: {shown!r}; looked in {where}"


def _summary(spec: ServerSpec, expand: Expander, target: str, cwd: str | None) -> str:
    if cwd is not None:
        words = [shown_command(target), *shown_args([expand.path(arg) for arg in spec.args])]
        target = " ".join(map(_quoted, words))
    notes = {
        "cwd": (cwd,) if cwd else (),
        "env": spec.env,
        "envFile": (expand.path(spec.env_file),) if spec.env_file else (),
        "headers": spec.headers,
        "reads": _referenced(spec, "name"),
        "asks for": input_ids(spec),
    }
    details = "; ".join(f"{label}: {', '.join(map(_quoted, names))}" for label, names in notes.items() if names)
    target = target if target.isprintable() else ascii(target)
    return f"{target} ({details})" if details else target


_PLAIN_WORD = re.compile(r"[\w@%+=:,./\\${}*…-]+")


def _quoted(word: str) -> str:
    """One word on one line, so that no argument can pass for two, or for part of the prompt."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    return shlex.quote(word) if word.isprintable() else repr(word)
