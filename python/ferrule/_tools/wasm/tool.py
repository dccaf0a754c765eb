"""One exported function of a component, and what it is let reach."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ferrule._calls.tool import Arguments, ProgressSink, Tool
from ferrule._config.variables import FullExpander
from ferrule._config.wasm import WasmSpec
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Rule
from ferrule._support.secrets import Secret, register, scrub
from ferrule._tools.deadline import check_timeout
from ferrule._tools.wasm.pool import Pool
from ferrule.errors import ConnectError, DeniedError


@dataclass(repr=False)
class WasmTool(Tool):
    kind = "wasm"

    name: str
    rule: Rule
    _function: str
    _schema: dict[str, Any]
    _spec: WasmSpec
    #: Of the content that was loaded, which is what runs even if the file is replaced.
    _digest: str
    _pool: Pool

    def __hash__(self) -> int:
        return hash(self.name)

    @cached_property
    def definition(self) -> dict[str, Any]:
        description = self._spec.descriptions.get(self._function) or f"{self._function}, from {self._spec.path.name}"
        return {"name": self.name, "description": description, "inputSchema": self._schema}

    @property
    def aliases(self) -> tuple[str, ...]:
        return (self._function,)

    @property
    def origin(self) -> str:
        return str(self._spec.path)

    async def _invoke(self, arguments: Arguments, timeout: float | None, progress: ProgressSink | None) -> ToolResult:
        check_timeout(timeout)
        spec, seconds = self._spec, self._spec.timeout_seconds if timeout is None else timeout
        # Variables are read and folders resolved only now, behind the gate.
        env, _held = self._environment() if spec.env else ({}, [])
        request = {
            "digest": self._digest,
            "function": self._function,
            "arguments": arguments,
            "memory": self._pool.options.limits.wasm_memory_bytes,
            "env": env,
            "folders": [(self._folder(name), name, name in spec.write) for name in (*spec.read, *spec.write)],
            "network": self._network(seconds) if spec.network else None,
        }
        result = ToolResult(await self._pool.call(spec.path, request, seconds), self.definition)
        if result.is_error and result.structured is None:
            return ToolResult.of(scrub(result.text), is_error=True)
        return result

    def _environment(self) -> tuple[dict[str, str], list[Secret]]:
        expand = FullExpander(self._spec.path.parents[1], self._pool.options.workspace, {})
        env = {name: expand.text(value) for name, value in self._spec.env.items()}
        if missing := expand.unset + expand.unanswered:
            raise ConnectError(f"{self.name} needs variables that are not set: {', '.join(missing)}")
        return env, [secret for name, value in (*expand.values, *env.items()) for secret in register(name, value)]

    def _folder(self, declared: str) -> str:
        options = self._pool.options
        folder, home = Path(os.path.realpath(options.workspace / declared)), Path(os.path.realpath(options.home))
        about = f"{self.name} declares the folder {folder}, which"
        if not folder.is_relative_to(options.workspace):
            raise DeniedError(f"{about} is outside the workspace {options.workspace}; change it, or --workspace")
        # The home holds tokens, and compiled code that runs outside the sandbox if it is tampered with.
        if home.is_relative_to(folder) or folder.is_relative_to(home):
            raise DeniedError(f"{about} overlaps ferrule's home, {home}; declare a narrower one")
        if not folder.is_dir():
            raise ConnectError(f"{about} does not exist")
        return str(folder)

    def _network(self, seconds: float) -> dict[str, Any]:
        options = self._pool.options
        return {
            "origins": self._spec.network,
            "timeout": seconds,
            "max_bytes": options.limits.max_message_bytes,
            "options": {
                "allow_private": options.allow_private,
                "resolve": dict(options.resolve),
                "proxy": options.proxy,
                "ca_bundle": options.ca_bundle and str(options.ca_bundle),
            },
        }
