"""Callers that make numbered calls, some with faults and some cancelled, and judge how each one ends."""

from __future__ import annotations

import asyncio
import mmap
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

import ferrule
from ferrule._session.session import backend_of
from ferrule._session.sync import SyncSession, as_async

#: Each fault, and the error that it causes. None means that the call is still answered.
FAULTS: dict[str, type[ferrule.FerruleError] | None] = {
    "die": ferrule.ServerLostError,
    "answer and die": None,
    "freeze": None,
    "stall": ferrule.CallTimeoutError,
    "late": None,
    "twice": None,
    "refuse": ferrule.RpcError,
    "truncate": ferrule.ProtocolError,
    "oversize": ferrule.ProtocolError,
    "flood progress": None,
    "flood changes": None,
    "flood requests": None,
    "flood noise": None,
    "flood stderr": None,
}
#: What may befall any call to a server on which other calls commit faults.
COLLATERAL = (ferrule.ServerLostError, ferrule.CallTimeoutError, ferrule.ConnectError)
#: What may befall any call once its session is closing.
CLOSED = (ferrule.ServerLostError, ferrule.UsageError)
#: Never reached by a call that ought to be answered.
PATIENT = 60.0
LOOPS, TASKS_A_LOOP, THREADS = 2, 48, 6


@dataclass(slots=True)
class Call:
    number: int
    tool: str
    #: Whether it must be answered, unless it is cancelled.
    sure: bool
    timeout: float
    fault: str | None = None
    padding: str = ""
    cancel_after: float | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return {"number": self.number, "padding": self.padding} | ({"fault": self.fault} if self.fault else {})


@dataclass
class Storm:
    """`calm` tools are spared all faults, so that harm which spreads from one server to another shows."""

    calm: Sequence[str]
    rough: Sequence[str]
    #: How many times each call has run, by the servers' count.
    ledger: mmap.mmap
    seed: int
    fault_every: int
    problems: list[str] = field(default_factory=list)
    endings: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._made = self._latest = 0
        self._closing = False
        self._ended = bytearray(len(self.ledger))
        self._unsent = bytearray(len(self.ledger))
        self._recording = threading.Lock()

    def rehearse(self, session: SyncSession, tools: Sequence[str]) -> None:
        """Commit each fault alone on each of these tools, where it must have exactly its own effect."""

        def commit_each(tool: str, numbers: Iterator[int]) -> None:
            server = backend_of(as_async(session)).pools[tool.removesuffix("__act")].first
            for fault in FAULTS:
                stream = server.connection if "die" in fault and server.spec.transport == "sse" else None
                self._call_blocking(session, Call(next(numbers), tool, True, _timeout(fault), fault))
                self._call_blocking(session, Call(next(numbers), tool, "die" not in fault, PATIENT))
                # A failed POST can show a death before the event stream's end does, which would hit the next call.
                while stream is not None and stream.ending is None:
                    time.sleep(0.002)

        with ThreadPoolExecutor(len(tools)) as pool:
            list(pool.map(commit_each, tools, [self._take(2 * len(FAULTS)) for _ in tools]))

    def blow(self, session: SyncSession, calls: int, *, close: bool = False) -> None:
        """Make this many calls, from several event loops and threads at once. `close` closes the session halfway."""
        first, numbers = self._made, self._take(calls)
        workers = [lambda: asyncio.run(self._call_from_loop(as_async(session), numbers))] * LOOPS
        workers += [lambda: self._call_from_thread(session, numbers)] * THREADS
        threads = [threading.Thread(target=worker, daemon=True) for worker in workers]
        for thread in threads:
            thread.start()
        chance = random.Random(self.seed << 32 | first)
        for moment in [first + calls // 2] if close else range(first, first + calls, 10 * self.fault_every):
            while self._latest < moment:
                time.sleep(0.002)
            if close:
                self._closing = True
                session.close()
            else:
                self._kill_one(chance)
        for thread in threads:
            thread.join()
        self._closing = False

    def heal(self, session: SyncSession) -> None:
        """Every server must answer again. The first call may be the one that finds it dead."""
        for sure in (False, True):
            for tool, number in zip(self.rough, self._take(len(self.rough)), strict=True):
                self._call_blocking(session, Call(number, tool, sure, PATIENT))

    def audit(self) -> None:
        """Once the servers are gone, and so can run nothing more."""
        for number in range(self._made):
            ended, ran = self._ended[number], self.ledger[number]
            if ended != 1 or ran > 1:
                self.problems.append(f"call {number} ended {ended} times and ran {ran} times")
            if ran and self._unsent[number]:
                self.problems.append(f"call {number} ran, though its caller was told that it had not")

    def _kill_one(self, chance: random.Random) -> None:
        """From outside, so at any moment; and then its successor, as that starts or shakes hands."""
        name = chance.choice([tool for tool in self.rough if tool.startswith("stdio")]).removesuffix("__act")
        killed: set[psutil.Process] = set()
        deadline = time.monotonic() + 0.5
        while len(killed) < 2 and time.monotonic() < deadline:
            for child in set(psutil.Process().children()) - killed:
                with suppress(psutil.NoSuchProcess):
                    if name in child.cmdline():
                        child.kill()
                        killed.add(child)
            time.sleep(chance.uniform(0, 0.02))

    def _take(self, count: int) -> Iterator[int]:
        self._made += count
        return iter(range(self._made - count, self._made))

    def _plan(self, number: int) -> Call:
        """The same for a seed, whichever caller draws the number."""
        chance = random.Random(self.seed << 32 | number)
        if number % self.fault_every == 0:
            fault = list(FAULTS)[number // self.fault_every % len(FAULTS)]
            return Call(number, chance.choice(self.rough), False, _timeout(fault), fault)
        calm = chance.random() < 0.2
        call = Call(number, chance.choice(self.calm if calm else self.rough), calm, PATIENT if calm else 0.3)
        if chance.random() < 0.005:
            call.padding = "é" * chance.randrange(100_000)
        if chance.random() < 0.05:
            call.cancel_after = chance.choice([0, chance.expovariate(100)])
        elif chance.random() < 0.01:
            call.sure, call.timeout = False, 10 ** chance.uniform(-6, -2)
        return call

    async def _call_from_loop(self, session: ferrule.Session, numbers: Iterator[int]) -> None:
        async def work() -> None:
            for call in map(self._plan, numbers):
                if call.cancel_after is None:
                    await self._call(session, call)
                    continue
                task = asyncio.create_task(self._call(session, call))
                timer = loop.call_later(call.cancel_after, task.cancel)
                await asyncio.wait([task])
                timer.cancel()
                if task.cancelled():
                    self._end(call, "cancelled")

        loop = asyncio.get_running_loop()
        await asyncio.gather(*(work() for _ in range(TASKS_A_LOOP)))

    async def _call(self, session: ferrule.Session, call: Call) -> None:
        def progress(news: ferrule.Progress) -> None:
            if news.message != str(call.number):
                self.problems.append(f"call {call.number} got the progress of call {news.message}")

        on_progress = progress if call.fault else None
        try:
            self._judge(
                call, await session.call(call.tool, call.arguments, timeout=call.timeout, on_progress=on_progress)
            )
        except Exception as error:
            self._judge(call, error)

    def _call_from_thread(self, session: SyncSession, numbers: Iterator[int]) -> None:
        for call in map(self._plan, numbers):
            self._call_blocking(session, call)

    def _call_blocking(self, session: SyncSession, call: Call) -> None:
        try:
            self._judge(call, session.call(call.tool, call.arguments, timeout=call.timeout))
        except Exception as error:
            self._judge(call, error)

    def _judge(self, call: Call, outcome: ferrule.ToolResult | Exception) -> None:
        due = FAULTS.get(call.fault or "")
        if isinstance(outcome, Exception):
            as_due = type(outcome) is due and getattr(outcome, "data", call.number) == call.number
            excused = (() if call.sure else COLLATERAL) + (CLOSED if self._closing else ())
            right = as_due or isinstance(outcome, excused)
            self._unsent[call.number] = not getattr(outcome, "may_have_run", True) or "never sent" in str(outcome)
        else:
            own = outcome.text == f"{call.number}{call.padding}" and self.ledger[call.number] == 1
            right = own and due is None
        if not right:
            self.problems.append(f"call {call.number} to {call.tool} ({call.fault or 'no fault'}): {outcome!r:.300}")
        self._end(call, type(outcome).__name__)

    def _end(self, call: Call, ending: str) -> None:
        with self._recording:
            self._ended[call.number] += 1
            self._latest = max(self._latest, call.number)
            self.endings[ending] += 1


def _timeout(fault: str) -> float:
    return 0.3 if fault == "stall" else PATIENT
