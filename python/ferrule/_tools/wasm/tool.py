"""One exported function of a component, and what it is let reach."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ferrule._calls.call import Call
from ferrule._calls.tool import LocalTool
from ferrule._config.variables import FullExpander
from ferrule._config.wasm import WasmSpec
from ferrule._core import Secret, scrub
from ferrule._mcp.results import ToolResult
from ferrule._policy.authority import Requirement
from ferrule._support.secrets import register
from ferrule._tools.wasm.pool import WorkerPool
from ferrule.errors import ConnectError, DeniedError


class WasmTool(LocalTool):
    kind = "wasm"

    def __init__(
        self,
        requirement: Requirement,
        function: str,
        schema: dict[str, Any],
        spec: WasmSpec,
        digest: str,
        pool: WorkerPool,
    ) -> None:
        """`digest` is of the content that was loaded, which is what runs even if the file is replaced."""
        description = spec.descriptions.get(function) or f"{function}, from {spec.path.name}"
        super().__init__(requirement, function, str(spec.path), description, schema, (spec, digest))
        self._function, self._spec, self._digest, self._pool = function, spec, digest, pool

    async def _run(self, call: Call) -> ToolResult:
        spec, seconds = self._spec, call.timeout or self._spec.timeout_seconds
        # Variables are read and folders resolved only now, behind the gate.
        env, _held = self._environment() if spec.env else ({}, [])
        request = {
            "digest": self._digest,
            "function": self._function,
            "arguments": call.arguments,
            "memory": self._pool.options.limits.wasm_memory_bytes,
            "env": env,
            "folders": [(self._folder(name), name, name in spec.write) for name in (*spec.read, *spec.write)],
            "network": self._network(seconds) if spec.network else None,
        }
        result = ToolResult(await self._pool.call(spec.path, request, seconds))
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
