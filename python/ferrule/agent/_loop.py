"""The loop: ask the model, run the tools that it calls, and ask again until it answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar, Token
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import iscoroutinefunction
from time import perf_counter
from typing import Literal, TypedDict

from ferrule._calls.registry import Registry
from ferrule._config import Declarations, ModelSpec
from ferrule._config.options import HostOptions
from ferrule._core import Scrubber
from ferrule._mcp.results import ToolResult
from ferrule._tools.subagent import SubagentFailure
from ferrule.agent._choice import choose_provider, inherit
from ferrule.agent._errors import ContextFullError, ImageRefusedError, ModelUnavailableError, StepLimitError
from ferrule.agent._messages import (
    Message,
    ToolCall,
    check_history,
    has_redaction,
    repair_history,
    scrubbed,
    tool_call,
    without_images,
)
from ferrule.agent._provider import Completion, Finish, Provider, Request, Usage
from ferrule.agent._results import Send, hides_secret, make_call, refusal, shows_redaction
from ferrule.agent._toolset import Toolset
from ferrule.errors import FerruleError, UsageError

#: For a model that is unavailable or rate limited.
_RETRIES = 3
_FIRST_WAIT = 0.5
_LONGEST_WAIT = 60
#: A subagent that fails with one of these was given too large a task. Its parent's model can fix that: it is no fault.
_TASK_TOO_LARGE = (StepLimitError, ContextFullError)


@dataclass(slots=True)
class Answer:
    output: str = ""
    #: How many times the model replied.
    steps: int = 0
    #: Includes its subagents' usage.
    usage: Usage = field(default_factory=Usage)
    #: The whole conversation, to pass on as the next turn's `history`.
    messages: list[Message] = field(default_factory=list, repr=False)
    finish: Finish = "stop"
    #: Calls that failed through no fault of the model or the tool: denied, timed out, a server lost. Subagents' too.
    faults: list[FerruleError] = field(default_factory=list)
    model_seconds: float = 0
    tool_seconds: float = 0


@dataclass(frozen=True, slots=True)
class RunEvent:
    """`text` is a piece of the reply, `message` an addition to the conversation, `notice` a word for the user."""

    kind: Literal["text", "message", "notice"]
    text: str = ""
    message: Message | None = None


Watcher = Callable[[RunEvent], object]


class RunOptions(TypedDict, total=False):
    history: Sequence[Message]
    #: Gets the model's text as it is written, unless `stream` is off.
    watch: Watcher | None
    stream: bool
    #: What would go into `Answer.faults` ends the run.
    raise_faults: bool
    #: Filled as the run goes, so that its owner has the transcript and the usage even after an error.
    into: Answer | None


#: The turn whose tool call is running, which a subagent reports to.
_current_turn: ContextVar[_Turn | None] = ContextVar("calling", default=None)


class Agent:
    """Holds nothing of any one conversation, so any number can run at once."""

    def __init__(
        self,
        declarations: Declarations,
        options: HostOptions,
        registry: Registry,
        provider: Provider | None = None,
        parent: Agent | None = None,
    ) -> None:
        """`parent` makes this a subagent."""
        self.model: ModelSpec = declarations.manifest.model
        if parent:
            self.model = inherit(self.model, parent.model)
            if options.fake_script:
                options = replace(options, provider=options.provider or "fake", fake_script=None)
        self.options = options
        self.instructions = declarations.instructions
        self.registry = registry
        self.max_steps = min(options.limits.max_steps, declarations.manifest.max_steps or options.limits.max_steps)
        self._given_provider = provider
        self._is_subagent = parent is not None
        self._toolset = Toolset(())

    @cached_property
    def provider(self) -> Provider:
        """It makes one attempt a request. Raises UsageError if none is chosen, or its key is missing."""
        return self._given_provider or choose_provider(self.model, self.options)

    def toolset(self) -> Toolset:
        tools = self.registry.routes.model_tools
        if not self._toolset.describes(tools):
            self._toolset = Toolset(tools)
        self._toolset.tools = tools
        return self._toolset

    async def call(self, send: Send, call: ToolCall, answer: Answer) -> ToolResult:
        """One call with no model behind it, recorded in `answer` as a model's would be. Any error is raised."""
        answer.messages.append({"role": "assistant", "content": "", "tool_calls": [scrubbed(call)]})
        with _Turn(self, send, answer, raise_faults=True):
            outcome = await make_call(send, self.registry, call, self.options.limits.max_result_chars)
        if outcome.result is None:
            raise outcome.error or AssertionError
        answer.messages.append(outcome.message)
        return outcome.result

    async def run(
        self,
        send: Send,
        prompt: str,
        *,
        history: Sequence[Message] = (),
        watch: Watcher | None = None,
        stream: bool = True,
        raise_faults: bool = False,
        into: Answer | None = None,
    ) -> Answer:
        if not isinstance(prompt, str) or not prompt.strip():
            raise UsageError("the prompt is empty" if isinstance(prompt, str) else "the prompt must be a string")
        if watch and iscoroutinefunction(watch):
            raise UsageError("watch= must be a plain function, not an async one; it can put events on a queue")
        if into and into.messages:
            raise UsageError("into= must be a new Answer; to go on with a conversation, pass history=answer.messages")
        answer = into or Answer()
        parent = _current_turn.get() if self._is_subagent else None
        raise_faults = parent.raise_faults if parent else raise_faults
        turn, provider = _Turn(self, send, answer, watch, stream, raise_faults, parent), self.provider
        if history:
            check_history(history)
            earlier = repair_history(history)
            answer.messages = scrubbed(earlier)
            turn.sent = [
                own if own["role"] == "user" else clean for own, clean in zip(earlier, answer.messages, strict=True)
            ]
        turn.add({"role": "user", "content": prompt})
        while calls := await turn.ask(provider):
            if answer.steps >= self.max_steps:
                own = self.max_steps < self.options.limits.max_steps
                setting = "runtime.max_model_steps in agent.yaml" if own else "--limit max_steps=N"
                raise StepLimitError(f"the model had not answered after {answer.steps} steps; {setting} allows more")
            await turn.call_all(calls)
        return answer


@dataclass(slots=True)
class _Turn:
    agent: Agent
    send: Send
    answer: Answer
    watch: Watcher | None = None
    stream: bool = False
    raise_faults: bool = False
    parent: _Turn | None = None
    #: The conversation as it is sent. Unlike `answer.messages`, it keeps secrets that the user or the model wrote.
    sent: list[Message] = field(default_factory=list)
    _entered: tuple[float, Token[_Turn | None]] = field(init=False)

    def __enter__(self) -> None:
        """While tools run: their time counts, and a subagent among them reports to this turn."""
        self._entered = perf_counter(), _current_turn.set(self)

    def __exit__(self, *exception: object) -> None:
        self.answer.tool_seconds += perf_counter() - self._entered[0]
        _current_turn.reset(self._entered[1])

    def add(self, message: Message) -> Message:
        """Returns it as the transcript has it."""
        if (
            message["role"] != "tool"
            and shows_redaction(message)
            and (message["role"] == "user" or not self._saw_redaction())
        ):
            message["verbatim"] = True
        kept = message if message["role"] == "tool" else scrubbed(message)
        if kept is not message:
            kept.pop("verbatim", None)
        self.sent.append(message)
        self.answer.messages.append(kept)
        if self.watch:
            self.watch(RunEvent("message", message=kept))
        return kept

    async def ask(self, provider: Provider) -> Sequence[ToolCall]:
        """One step of the model. Returns the calls that it wants made."""
        answer, start = self.answer, perf_counter()
        request = Request(self.agent.instructions, self.sent, self.agent.toolset())
        try:
            completion = await self._complete(provider, request)
        finally:
            answer.model_seconds += perf_counter() - start
        while self.watch and request.tools.losses:
            self._notice(request.tools.losses.pop(0))
        answer.steps += 1
        self._add_usage(completion.usage)
        calls = completion.message.get("tool_calls", ())
        if calls:
            _normalise_calls(calls, len(answer.messages))
        message = self.add(completion.message)
        if not calls:
            answer.output, answer.finish = message["content"], completion.finish
            if answer.finish == "stop" and not answer.output.strip():
                answer.finish = "empty"
        return calls

    async def call_all(self, calls: Sequence[ToolCall]) -> None:
        """All at once. A server that takes one call at a time gets them in the model's order."""
        with self:
            if len(calls) == 1:
                self.add(await self._call(calls[0]))
            else:
                await self._call_together(calls)

    def _add_usage(self, usage: Usage) -> None:
        self.answer.usage.input_tokens += usage.input_tokens
        self.answer.usage.output_tokens += usage.output_tokens
        if self.parent:
            self.parent._add_usage(usage)

    def _record_fault(self, fault: FerruleError) -> None:
        if self.parent:
            self.parent._record_fault(fault)
        self.answer.faults.append(fault)

    def _handle_fault(self, fault: FerruleError) -> None:
        # One that a subagent raised is recorded already.
        if fault not in self.answer.faults:
            self._record_fault(fault)
        if self.raise_faults:
            raise fault

    async def _complete(self, provider: Provider, request: Request) -> Completion:
        failures, streams = 0, self.watch and self.stream
        while True:
            try:
                return await (self._streaming(provider, request) if streams else provider.complete(request))
            except ModelUnavailableError as error:
                if failures >= _RETRIES or (error.retry_after or 0) > _LONGEST_WAIT:
                    raise
                seconds = _backoff(failures) if error.retry_after is None else error.retry_after
                failures += 1
                self._notice(f"{error}; trying again in {seconds:.1f} s")
                await asyncio.sleep(seconds)
            except ImageRefusedError as error:
                if not any("images" in message for message in self.answer.messages):
                    raise
                self._notice(f"{error}; going on without images")
                for messages in (self.sent, self.answer.messages):
                    messages[:] = map(without_images, messages)

    async def _streaming(self, provider: Provider, request: Request) -> Completion:
        scrubber = Scrubber()
        request.on_text = lambda text: self._show(scrubber.feed(text))
        completion = await provider.complete(request)
        self._show(scrubber.finish())
        return completion

    async def _call_together(self, calls: Sequence[ToolCall]) -> None:
        tasks = [asyncio.ensure_future(self._call(call)) for call in calls]
        try:
            await asyncio.gather(*tasks)
        finally:
            # Also when the turn is cut short: a result that came is kept, and no call is left running.
            for task in tasks:
                task.cancel()
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if not isinstance(outcome, BaseException):
                    self.add(outcome)

    async def _call(self, call: ToolCall) -> Message:
        registry, limit = self.agent.registry, self.agent.options.limits.max_result_chars
        if refused := refusal(call, registry, self._saw_redaction, limit):
            return refused
        outcome = await make_call(self.send, registry, call, limit)
        if type(result := outcome.result) is SubagentFailure and not isinstance(result.error, _TASK_TOO_LARGE):
            self._handle_fault(result.error)
        elif outcome.fault:
            self._handle_fault(outcome.fault)
        return outcome.message

    def _saw_redaction(self) -> bool:
        return any(map(hides_secret, self.sent)) or has_redaction(list(self.agent.toolset()))

    def _show(self, text: str) -> None:
        if self.watch and text:
            self.watch(RunEvent("text", text))

    def _notice(self, text: str) -> None:
        if self.watch:
            self.watch(RunEvent("notice", text))


def _normalise_calls(calls: Sequence[ToolCall], position: int) -> None:
    """Local servers leave ids out, or give every call the same one. A user's provider may leave arguments as JSON."""
    seen = {""}
    for number, call in enumerate(calls):
        if type(call.get("arguments")) is not dict:
            call.update(tool_call(call.get("id"), call["name"], call.get("arguments")))
        if (call.get("id") or "") in seen:
            call["id"] = f"call_{position}_{number}"
        seen.add(call["id"])


def _backoff(failures: int) -> float:
    from random import uniform

    return _FIRST_WAIT * 2.0**failures * uniform(0.75, 1)
