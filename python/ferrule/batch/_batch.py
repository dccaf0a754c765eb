"""One job, from its input to its output."""

from __future__ import annotations

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, Unpack

from ferrule._config import Declarations
from ferrule._config.options import HostOptions
from ferrule._session.host import Host, Options, SourceLike
from ferrule._session.session import backend_of
from ferrule._support import background
from ferrule._support.extras import require
from ferrule.batch._approvals import Approvals
from ferrule.batch._breaker import Breaker
from ferrule.batch._job import Job, agent_digest, model_digest, provider_name, settings_digest, task_digest
from ferrule.batch._output import Output
from ferrule.batch._records import Record, Summary
from ferrule.batch._rows import Row
from ferrule.batch._runner import Needs, Runner, run_all
from ferrule.batch._settings import Settings, check_count, kinds_to_retry
from ferrule.batch._spool import Input, Spool
from ferrule.errors import FerruleError, UsageError

_log = logging.getLogger("ferrule.batch")
_SETTINGS = [field.name for field in fields(Settings) if field.name != "task"]
_TASK = ("system", "model_options", "output_type", "output_schema")
#: Rows that never wait must still yield to the event loop, or signals and progress reports would be held up.
_ROWS_BETWEEN_YIELDS = 16


class BatchOptions(Options, total=False):
    """The keywords of `ferrule.connect`, and how rows are run."""

    concurrency: int
    share: bool | Collection[str]
    replicas: int
    spares: int
    requests_per_minute: float | None
    tokens_per_minute: float | None
    row_timeout: float | None
    #: As for `session.run`. A row's own replace them.
    system: str | None
    model_options: Mapping[str, Any] | None
    output_type: Any
    output_schema: Mapping[str, Any] | None


class Batch:
    """Enter it with `async with`; then iterate over it for each row's record, or `await batch.run()`."""

    def __init__(
        self,
        source: SourceLike,
        rows: Input,
        output: str | os.PathLike[str] | None = None,
        *,
        template: str | None = None,
        format: str | None = None,
        retry_errors: bool | str | Collection[str] = False,
        allow_changes: bool = False,
        max_failures: int = 25,
        ray: str | None = None,
        workers: int | None = None,
        notify: Callable[[str], object] = _log.warning,
        **options: Unpack[BatchOptions],
    ) -> None:
        check_count("max_failures", max_failures, 0)
        self._wants_spares = bool(options.get("spares"))
        given: dict[str, Any] = dict(options)
        task = {name: value for name in _TASK if (value := given.pop(name, None)) is not None}
        self._settings = Settings(task=task, **{name: given.pop(name) for name in _SETTINGS if name in given})
        if ray is not None:
            require("ray", "ray")
            if options.get("elicit"):
                raise UsageError("elicit= cannot answer servers that run on Ray's workers; leave out one of the two")
        if workers is not None:
            check_count("workers", workers, 1)
            if ray is None:
                raise UsageError("workers are Ray actors; add --ray, or use --concurrency on one machine")
            if workers > self._settings.concurrency:
                raise UsageError(f"{workers} workers need at least as many rows in flight; raise --concurrency")
        if retry_errors and output is None:
            raise UsageError("retry_errors runs the failed rows of an earlier output again; name that file")
        if format is not None and not isinstance(rows, str | os.PathLike):
            raise UsageError("format says how to read a file, and these rows are not one")
        self.summary = Summary()
        self._source, self._options, self._notify = source, given, notify
        self._input, self._output_path = (rows, template, format), output
        self._retried_kinds, self._max_failures = kinds_to_retry(retry_errors), max_failures
        self._allows_changes = allow_changes
        self._ray, self._workers = ray, workers
        self._stack = AsyncExitStack()
        self._output: Output | None = None
        self._work: Callable[[], Awaitable[None]] | None = None
        self._task: asyncio.Task[None] | None = None
        self._queue: _RecordQueue | None = None
        self._stopped: FerruleError | None = None

    @property
    def output(self) -> str | None:
        """The file that holds the results. It is another than was asked for if some program took that one over."""
        return self._output.name if self._output else None

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self._stack.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Rows in flight are given up, and left for the next run."""
        try:
            if self._task is not None:
                self._task.cancel()
                await asyncio.gather(self._task, return_exceptions=True)
        finally:
            await self._stack.aclose()

    async def run(self) -> Summary:
        """Run every row that is left."""
        await self._start()
        return self.summary

    async def __aiter__(self) -> AsyncIterator[Record]:
        """The rows that are left, as they finish. Each is in the output before it is yielded."""
        task = self._start()
        queue = self._queue = _RecordQueue(self._settings.concurrency)
        task.add_done_callback(lambda _: queue.arrived.set())
        while queue.records or not task.done():
            if queue.records:
                yield queue.take()
            else:
                queue.arrived.clear()
                await queue.arrived.wait()
        task.result()

    async def _open(self) -> None:
        approvals = Approvals(self._options.get("approve"))
        options: dict[str, Any] = self._options | {"approve": approvals}
        if self._ray is not None:
            from ferrule.batch._cluster import Cluster

            cluster = Cluster(self._ray, self._workers, self._source, self._options, self._notify)
            options |= cluster.listeners
        backend = backend_of(Host(**options).session(self._source))
        declarations, host_options = backend.source.load(), backend.options
        self._check_spares(declarations)
        if self._output_path is not None:
            self._output = Output(self._output_path, self._notify)
            self._stack.callback(self._output.close)
        spool = Spool()
        self._stack.callback(spool.close)
        if isinstance(self._input[0], str | os.PathLike):
            await background.in_thread(spool.fill, *self._input)
        else:
            # The caller's generator may be tied to its thread.
            spool.fill(*self._input)

        agent = agent_digest(declarations, host_options)
        asks_model = spool.has_prompts or any(folder.name in spool.tools for folder in declarations.subagents)
        model = model_digest(declarations, host_options) if asks_model else ""
        provider = self._provider_name(declarations, host_options) if asks_model else None
        operator = settings_digest(host_options, provider, elicits=bool(options.get("elicit")))
        task = self._task_digest(spool)
        job = Job(spool.digest[:12], agent[:8], model[:6], settings=operator[:6], task=task[:6])
        done = await background.in_thread(self._resume, job, spool)
        self._work = partial(asyncio.sleep, 0)
        if self.summary.remaining:
            settings = replace(self._settings, concurrency=min(self._settings.concurrency, self.summary.remaining))
            runner, needs = Runner(backend, settings, approvals, self._notify), Needs(spool.has_prompts, spool.tools)
            self._stack.push_async_callback(runner.close)
            await runner.open(needs)
            instructions = backend.registry.routes.instructions if needs.model else {}
            job = job.with_tools(runner.offer, filter(needs.covers, backend.tools), instructions)
            self._check(job, "tools", "definitions", "instructions")
            self._breaker = Breaker(self._max_failures, self.summary.remaining)
            rows = self._breaker.watch(spool.rows(skip=done))
            if self._ray is None:
                self._work = partial(self._run_here, runner, str(job), rows, settings.concurrency)
            else:
                await runner.close()
                self._stack.push_async_callback(cluster.close)
                await cluster.open(declarations, host_options, settings, needs, agent, runner.offer)
                self._work = partial(cluster.run, str(job), rows, self._deliver, self._wait_for_room)
        if self._output:
            self._output.repair(adding=self.summary.remaining > 0)

    def _check_spares(self, declarations: Declarations) -> None:
        servers = (spec.id for spec in declarations.servers if spec.enabled)
        shares_all = self._settings.share is True or (
            not declarations.subagents and all(map(self._settings.shares, servers))
        )
        if self._wants_spares and self._settings.share and shares_all:
            raise UsageError("spares are copies of servers that rows do not share, and --share leaves none")

    def _task_digest(self, spool: Spool) -> str:
        if self._settings.task and not spool.has_prompts:
            raise UsageError(f"no row asks a model, so {min(self._settings.task)} could have no effect")
        return task_digest(spool.options_digest, self._settings.task)

    def _provider_name(self, declarations: Declarations, options: HostOptions) -> str:
        given = self._options.get("provider")
        return provider_name(declarations, options) if isinstance(given, str | None) else type(given).__qualname__

    def _resume(self, job: Job, spool: Spool) -> bytearray:
        done = bytearray(spool.total + 1)
        if output := self._output:
            output.scan(done, self._retried_kinds)
        for note in () if output and job.has_task_of(output.jobs) else spool.notes:
            self._notify(note)
        if output:
            job.check(output.name, output.jobs, ["input"])
            self._check(job, "agent", "model", "settings", "task")
            self.summary.resumed_kinds, self.summary.resumed_errors = output.errors, output.errors.total()
        self.summary.total, self.summary.resumed = spool.total, done.count(1)
        return done

    def _check(self, job: Job, *parts: str) -> None:
        """Errors that are about to run again don't count: the change may be their fix."""
        if self._output and not self._allows_changes:
            job.check(self._output.name, self._output.kept_jobs, parts)

    def _start(self) -> asyncio.Task[None]:
        if self._work is None or self._task is not None:
            raise UsageError("a batch runs once, inside `async with`")
        self.summary.start()
        self._task = asyncio.ensure_future(self._finish(self._work))
        return self._task

    async def _finish(self, work: Callable[[], Awaitable[None]]) -> None:
        """When `run` returns the output is complete, with one line for each row."""
        await work()
        if self._output:
            self._output.close()

    async def _run_here(self, runner: Runner, job: str, rows: Iterator[Row], concurrency: int) -> None:
        async def work() -> None:
            for count, row in enumerate(rows, 1):
                await runner.run(job, row, self._deliver)
                if self._queue:
                    await self._wait_for_room()
                if not count % _ROWS_BETWEEN_YIELDS:
                    await asyncio.sleep(0)

        await run_all([work() for _ in range(concurrency)])

    async def _wait_for_room(self) -> None:
        while self._queue and not self._queue.has_room.is_set():
            await self._queue.has_room.wait()

    def _deliver(self, record: Record) -> None:
        # After a failed write, another could follow half a line.
        if self._stopped:
            raise self._stopped
        try:
            if self._output:
                self._output.append(record)
            self.summary.add(record)
            if self._queue:
                self._queue.put(record)
            if self.summary.remaining:
                self._breaker.check(record)
        except FerruleError as error:
            self._stopped = error
            raise


class _RecordQueue:
    """Records on their way to the iterator. No row starts while it is far behind."""

    def __init__(self, most: int) -> None:
        self.records: deque[Record] = deque()
        self.arrived, self.has_room = asyncio.Event(), asyncio.Event()
        self.has_room.set()
        self._most = most

    def put(self, record: Record) -> None:
        self.records.append(record)
        self.arrived.set()
        if len(self.records) > self._most:
            self.has_room.clear()

    def take(self) -> Record:
        if len(self.records) <= self._most:
            self.has_room.set()
        return self.records.popleft()
