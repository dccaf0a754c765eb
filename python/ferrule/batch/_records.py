"""A row's result, as it is written and yielded, and the totals over them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, NotRequired, TypedDict, get_args

from ferrule.agent import Answer, BadKeyError, InputError, Message, ModelUnavailableError
from ferrule.batch._rows import Row, RowId
from ferrule.errors import DeniedError, FerruleError, ModelError, RpcError, UnknownToolError

VERSION = 1

ErrorKind = Literal["input", "model", "tool", "policy", "infrastructure"]
KINDS: tuple[ErrorKind, ...] = get_args(ErrorKind)
#: Retried unless others are named. A second try at a step limit, or after a denied call, would flatter the model.
RETRIED_KINDS: tuple[ErrorKind, ...] = ("input", "tool", "infrastructure")

# The first match counts. An endpoint that is down or refuses the key says nothing about the model behind it.
_KIND_OF: tuple[tuple[type[Exception], ErrorKind], ...] = (
    (ModelUnavailableError, "infrastructure"),
    (BadKeyError, "infrastructure"),
    (ModelError, "model"),
    (DeniedError, "policy"),
    (RpcError, "tool"),
    (UnknownToolError, "input"),
    (InputError, "input"),
)


class Fault(TypedDict):
    kind: ErrorKind
    type: str
    message: str


class Record(TypedDict):
    """The first four keys stay in this order: resuming reads no further into a line."""

    version: int
    job: str
    row: int
    status: Literal["ok", "error"]
    id: RowId
    output: str | None
    error: Fault | None
    retries: int
    finish: str | None
    steps: int
    usage: dict[str, int]
    timings: dict[str, float]
    transcript: list[Message]
    structured: NotRequired[Any]
    notices: NotRequired[list[str]]
    first_error: NotRequired[Fault | None]
    content: NotRequired[list[dict[str, Any]]]


@dataclass(slots=True)
class Timings:
    """What a row took, in seconds, beside what its Answer has counted."""

    total: float = 0
    startup: float = 0
    throttled: float = 0


def fault_of(error: BaseException) -> Fault:
    kind: ErrorKind = next((kind for base, kind in _KIND_OF if isinstance(error, base)), "infrastructure")
    known = error if isinstance(error, FerruleError) else FerruleError(repr(error))
    return {"kind": kind, "type": type(error).__name__, "message": str(known)}


def make_record(job: str, row: Row, answer: Answer, timings: Timings, fault: Fault | None) -> Record:
    record: Record = {
        "version": VERSION,
        "job": job,
        "row": row.number,
        "status": "error" if fault else "ok",
        "id": row.id,
        "output": (answer.text or None) if fault else answer.text,
        "error": fault,
        "retries": 0,
        "finish": None if fault or row.tool else answer.finish,
        "steps": answer.steps,
        "usage": answer.usage.as_dict(),
        # Whole microseconds first: `round(x, 6)` takes ten times as long.
        "timings": {
            "total": int(timings.total * 1e6) / 1e6,
            "model": int(answer.model_seconds * 1e6) / 1e6,
            "tools": int(answer.tool_seconds * 1e6) / 1e6,
            "startup": int(timings.startup * 1e6) / 1e6,
            "throttled": int(timings.throttled * 1e6) / 1e6,
        },
        "transcript": answer.messages,
    }
    if answer.notices:
        record["notices"] = answer.notices
    return record


@dataclass(slots=True)
class Summary:
    """Kept up to date as rows finish. All but the first four figures are of this run alone."""

    total: int = 0
    #: Rows that the output already had, and how many of them are errors.
    resumed: int = 0
    resumed_errors: int = 0
    resumed_kinds: Counter[ErrorKind] = field(default_factory=Counter)
    ok: int = 0
    #: Those of the `ok` rows whose answer is not whole, by their `finish`.
    incomplete: Counter[str] = field(default_factory=Counter)
    errors: Counter[ErrorKind] = field(default_factory=Counter)
    #: The first message of each kind of error.
    examples: dict[ErrorKind, str] = field(default_factory=dict)
    #: Rows that have `notices`, such as that results were left out, and the first of those.
    noticed: int = 0
    first_notice: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    #: Summed over rows.
    row_seconds: float = 0
    startup_seconds: float = 0
    throttled_seconds: float = 0
    _started: float = field(default_factory=perf_counter, repr=False)
    _latest: float = field(default=0, repr=False)

    @property
    def ran(self) -> int:
        return self.ok + self.errors.total()

    @property
    def remaining(self) -> int:
        return self.total - self.resumed - self.ran

    @property
    def seconds(self) -> float:
        """From the start of the first row to the end of the latest."""
        return max(self._latest - self._started, 0)

    def start(self) -> None:
        self._started = perf_counter()

    def add(self, record: Record) -> None:
        if fault := record["error"]:
            self.errors[fault["kind"]] += 1
            self.examples.setdefault(fault["kind"], fault["message"])
        else:
            self.ok += 1
            if (finish := record["finish"]) and finish != "stop":
                self.incomplete[finish] += 1
        if "notices" in record:
            self.noticed, self.first_notice = self.noticed + 1, self.first_notice or record["notices"][0]
        usage, timings = record["usage"], record["timings"]
        self.input_tokens += usage["input_tokens"]
        self.output_tokens += usage["output_tokens"]
        self.row_seconds += timings["total"]
        self.startup_seconds += timings["startup"]
        self.throttled_seconds += timings["throttled"]
        self._latest = perf_counter()
