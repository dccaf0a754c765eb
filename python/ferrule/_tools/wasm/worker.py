"""The process in which guests run, one call at a time. It speaks JSON-RPC on stdio.

Nothing can interrupt a thread that a guest has put to sleep, but a process can be killed.
"""

from __future__ import annotations

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import wasmtime
from wasmtime import Engine, Store, WasiConfig, WasmtimeError
from wasmtime.component import Component, ComponentInstanceType, ExportIndex, FuncType, Linker, ResultType

from ferrule._core import dumps, loads
from ferrule._support import safe_files
from ferrule._tools.wasm.values import Codec, Invalid, Unsupported, codec, record

_CORE_MODULE = b"\0asm\x01\0\0\0"
_STDERR_BYTES = 1 << 14
#: With the cap on each memory, these bound what an instance can allocate.
_LIMITS = {"memories": 4, "tables": 32, "table_elements": 1 << 20, "instances": 1000}


class Unusable(Exception):
    """The file cannot be run."""


class Function(NamedTuple):
    export: ExportIndex
    parameters: Codec
    result: Codec
    can_fail: bool


class Guest:
    """One compiled component. Each call gets a new instance, so no call sees or spoils another."""

    def __init__(self, engine: Engine, component: Component) -> None:
        self._engine, self._component = engine, component
        self._network: dict[str, Any] | None = None
        self._linker = Linker(engine)
        self._linker.allow_shadowing = True
        self._linker.add_wasip2()
        for name, wanted in component.type.imports(engine).items():
            if name.partition("@")[0] == "ferrule:tool/http":
                with self._linker.root() as root, root.add_instance(name) as http:
                    http.add_func("send", self._send)
            elif name.startswith("wasi:http/"):
                raise Unusable(f"imports {name}, which would bypass the egress guard; use ferrule:tool/http")
            elif not name.startswith("wasi:") and _has_functions(engine, wanted.ty):
                raise Unusable(f"imports {name}; only WASI 0.2 and ferrule:tool/http are provided")
        #: The functions that take or return what JSON cannot hold.
        self.left_out: list[str] = []
        exports = list(self._exports())
        uses = Counter(name for _, name, _ in exports)
        self.functions = {
            f"{interface}-{name}" if interface and uses[name] > 1 else name: function
            for interface, name, function in exports
        }
        if not self.functions:
            raise Unusable("exports no function whose arguments and result can be JSON")

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        function = self.functions[request["function"]]
        try:
            arguments = vars(function.parameters.lower(request["arguments"], "")).values()
        except Invalid as error:
            return _result(f"invalid arguments: {error}", is_error=True)
        self._network = request["network"]
        stderr = bytearray()
        try:
            with Store(self._engine) as store:
                store.set_limits(memory_size=request["memory"], **_LIMITS)
                store.set_wasi(_wasi(request, stderr))
                exported = self._linker.instantiate(store, self._component).get_func(store, function.export)
                assert exported is not None
                value = function.result.lift(exported(store, *arguments))
        except WasmtimeError as error:
            # The cause comes last, after a backtrace that is of no use to a model.
            cause = str(error).rpartition("Caused by:")[2].strip()
            # A line that was cut could end in half of a secret, which scrubbing would not know.
            whole = stderr if len(stderr) < _STDERR_BYTES else stderr.rpartition(b"\n")[0]
            said = whole.decode(errors="replace").strip()
            return _result(f"{request['function']} failed: {cause}" + (said and f"\nstderr:\n{said}"), is_error=True)
        if function.can_fail:
            ((case, value),) = value.items()
            if case == "err":
                return _result(f"{request['function']} failed" if value is None else value, is_error=True)
        return _result(value)

    def _exports(self) -> Iterator[tuple[str, str, Function]]:
        for name, export in self._component.type.exports(self._engine).items():
            kind = export.ty
            # `exports` is componentize-py's own, for use at build time.
            if isinstance(kind, ComponentInstanceType) and name != "exports":
                interface, parent = name.partition("@")[0].rpartition("/")[2], self._component.get_export_index(name)
                for inner, member in kind.exports(self._engine).items():
                    yield from self._function(interface, inner, member.ty, parent)
            else:
                yield from self._function("", name, kind, None)

    def _function(
        self, interface: str, name: str, kind: object, parent: ExportIndex | None
    ) -> Iterator[tuple[str, str, Function]]:
        if isinstance(kind, FuncType) and (export := self._component.get_export_index(name, parent)):
            try:
                can_fail = isinstance(kind.result, ResultType)
                yield interface, name, Function(export, record(kind.params), codec(kind.result), can_fail)
            except Unsupported:
                self.left_out.append(name)

    def _send(self, store: object, *request: Any) -> object:
        from ferrule._tools.wasm.network import send

        return send(self._network, *request)


class Worker:
    def __init__(self) -> None:
        self._engine = Engine()
        self._guests: dict[str, Guest] = {}

    def load(self, request: dict[str, Any]) -> dict[str, Any]:
        """Load the file at `path`; or, given a `digest`, that very content, whatever the file now holds."""
        digest, code = request["digest"], None
        try:
            if digest is None:
                code = Path(request["path"]).read_bytes()
                digest = hashlib.sha256(code).hexdigest()
            if digest not in self._guests:
                self._guests[digest] = Guest(self._engine, self._compiled(request, digest, code))
        except (Unusable, OSError) as error:
            return {"problem": str(error)}
        guest = self._guests[digest]
        schemas = {name: each.parameters.schema for name, each in guest.functions.items()}
        return {"digest": digest, "schemas": schemas, "left_out": guest.left_out}

    def call(self, request: dict[str, Any]) -> dict[str, Any]:
        return self._guests[request["digest"]].call(request)

    def _compiled(self, request: dict[str, Any], digest: str, code: bytes | None) -> Component:
        cached = Path(request["cache"], f"{digest}-{_wasmtime_version()}.cwasm")
        with suppress(WasmtimeError):  # not there, damaged, or made for another processor
            return Component.deserialize_file(self._engine, str(cached))
        if code is None:
            code = Path(request["path"]).read_bytes()
            if hashlib.sha256(code).hexdigest() != digest:
                raise Unusable("has changed since it was loaded; refresh the session")
        if code.startswith(_CORE_MODULE):
            raise Unusable("is a core module, not a component; build it for wasm32-wasip2")
        if not code.startswith(b"\0asm"):
            raise Unusable("is not a WASM binary")
        try:
            component = Component(self._engine, code)
        except WasmtimeError as error:
            raise Unusable(f"is not a valid component: {' '.join(str(error).split())}") from None
        with suppress(OSError):  # a read-only home costs only time
            cached.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            safe_files.replace(cached, bytes(component.serialize()), private=True)
        return component


def _has_functions(engine: Engine, kind: object) -> bool:
    if isinstance(kind, ComponentInstanceType):
        return any(_has_functions(engine, member.ty) for member in kind.exports(engine).values())
    return isinstance(kind, FuncType)


def _wasmtime_version() -> str:
    from importlib.metadata import version

    return version(wasmtime.__name__)


def _wasi(request: dict[str, Any], stderr: bytearray) -> WasiConfig:
    def keep(chunk: bytes) -> None:
        stderr.extend(chunk[: _STDERR_BYTES - len(stderr)])

    wasi = WasiConfig()
    wasi.stderr_custom = keep
    wasi.env = request["env"].items()
    for path, seen_as, writable in request["folders"]:
        wasi.preopen_dir(path, seen_as, writable)
    return wasi


def _result(value: Any, *, is_error: bool = False) -> dict[str, Any]:
    if value is None or isinstance(value, str):
        return {"content": [{"type": "text", "text": value}] if value else [], "isError": is_error}
    return _result(dumps(value).decode(), is_error=is_error) | {"structuredContent": value}


def main() -> None:
    worker = Worker()
    methods = {"load": worker.load, "call": worker.call}
    for line in sys.stdin.buffer:
        message = loads(line)
        if "id" in message:
            result = methods[message["method"]](message["params"]["arguments"])
            sys.stdout.buffer.write(dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}) + b"\n")
            sys.stdout.buffer.flush()
