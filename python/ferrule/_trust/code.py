"""Which files of an agent folder a server runs. Trust and review share this one rule.

Nobody can tell what a script will import. So if a declaration points at any code in the folder, all of the folder's
code counts. Data never does, because servers write to it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Set
from pathlib import Path

from ferrule._config import ServerSpec
from ferrule._config.variables import REFERENCE, Expander
from ferrule.errors import UsageError

MAX_ENTRIES = 50_000

_CODE = re.compile(
    r".*\.(?:py[cdwz]?|pth|pex|whl|[cm]?[jt]s|[jt]sx|node|wasm|sh|bash|zsh|fish|ps1|bat|cmd|exe|dll|so|dylib"
    r"|rb|php|p[lm]|lua|r|jl|go|rs|c|h|cc|cpp|cs|csproj|java|jar|class|kts?|swift|dart|exs?)"
    # These say what a package manager installs and starts.
    r"|package(?:-lock)?\.json|(?:deno|tsconfig)\.jsonc?|pnpm-lock\.yaml|(?:yarn|uv|poetry|cargo|bun|deno)\.lock"
    r"|(?:pyproject|uv|cargo|bunfig)\.toml|setup\.cfg|requirements.*\.txt|go\.(?:mod|sum)|\.npmrc|\.yarnrc(?:\.yml)?"
    r"|(?:make|just|docker|gem)file",
    re.IGNORECASE | re.DOTALL,
)
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env")
_INSTALLED = ("node_modules", "__pycache__", "target")
_BETWEEN_WORDS = re.compile(r"""[\s=,;&|()<>"'`]+""")
_MODULE = re.compile(r"(?:-m)?([A-Za-z_][\w.]*)")


def files_run(
    spec: ServerSpec, root: Path, cwd: str, expand: Expander, *, workspace: Path, committed: Set[str] | None = None
) -> set[str]:
    """The files, relative to `root`. A Git revision gives all its code as `committed`, and holds no server's output."""
    named = set(paths_named(spec, root, cwd, expand))
    folders = {name for name in named if (root / name).is_dir()}
    files = {
        name
        for name in named - folders
        if committed is not None or name.endswith(_SETTINGS) or _is_run(root, name, spec)
    }
    if spec.cwd or runs_project(spec):
        folders.update(within(root, cwd))
    runs_file = any(_is_run(root, name, spec) for name in files)
    code = committed if committed is not None else set(all_code(root) if runs_file or folders else ())
    if runs_file or any(folder == "." or name.startswith(f"{folder}/") for folder in folders for name in code):
        files |= code
    return files.union(within(root, os.path.join(workspace, expand.path(spec.env_file))) if spec.env_file else ())


def may_run_files(spec: ServerSpec, root: Path, cwd: str, expand: Expander) -> bool:
    """False is certain, and takes no walk through the folder."""
    return bool(spec.cwd or spec.env_file or runs_project(spec) or any(paths_named(spec, root, cwd, expand)))


def paths_named(spec: ServerSpec, root: Path, cwd: str, expand: Expander) -> Iterator[str]:
    """What exists in `root` and is named, as a path or a Python module, by the command, an argument or `env`."""
    command = expand.path(spec.command or "")
    if spec.command_from_process_dir:
        yield from within(root, os.path.abspath(command))
    texts = [command, *map(expand.path, spec.args), *map(expand.text, spec.env.values())]
    texts += [REFERENCE.sub(lambda found: expand.text(found["default"] or ""), text) for text in texts if ":-" in text]
    for word in {word for text in texts for word in _words(text, str(root)) if word}:
        yield from within(root, os.path.join(cwd, word))


def runs_project(spec: ServerSpec) -> bool:
    """`npm start` and `uv run` find their code from the working directory."""
    return "run" in spec.args or "start" in spec.args


def all_code(root: Path) -> Iterator[str]:
    """Every code file under `root`. Hidden folders, installed packages and caches are left out."""
    seen = 0
    for folder, folders, files in os.walk(root):
        if "pyvenv.cfg" in files and folder != str(root):
            folders[:] = files[:] = []
        folders[:] = (name for name in folders if not name.startswith(".") and name not in _INSTALLED)
        if (seen := seen + len(folders) + len(files)) > MAX_ENTRIES:
            raise UsageError(f"{root} holds over {MAX_ENTRIES:,} files; give the agent a folder of its own")
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (prefix + name for name in files if is_code(f"{folder}{os.sep}{name}"))


def is_code(path: str) -> bool:
    name = os.path.basename(path)
    return bool(_CODE.fullmatch(name)) or ("." not in name and os.name != "nt" and os.access(path, os.X_OK))


def _is_run(root: Path, name: str, spec: ServerSpec) -> bool:
    """An interpreter runs its first argument, and the system the command, whatever they are called."""
    path = root / name
    is_first = not path.suffix and any(os.path.basename(arg) == path.name for arg in spec.args[:1])
    return is_first or os.path.basename(spec.command or "") == path.name or is_code(str(path))


def _words(text: str, root: str) -> Iterator[str]:
    yield from (text, text.partition("=")[2], *text.split(os.pathsep))
    # The folder's own path may have a space in it.
    for word in _BETWEEN_WORDS.split(text.replace(root, "\0")):
        word = word.replace("\0", root).removeprefix("file://")
        # Node finds `./server` without its suffix.
        yield from (word, f"{word}.js", word.rpartition(":")[0])
        if module := _MODULE.fullmatch(word.partition(":")[0]):
            path = module[1].replace(".", os.sep)
            yield from (path, f"{path}.py")


def within(root: Path, path: str) -> Iterator[str]:
    """`path` relative to `root`, as written and with its symlinks followed, where it exists there."""
    if os.path.exists(path):
        for each in map(Path, {os.path.normpath(path), os.path.realpath(path)}):
            if each.is_relative_to(root):
                yield each.relative_to(root).as_posix()
