"""Reads a stored job as far as it is sound, so that a damaged one harms no other."""

import json
from typing import Annotated, Any, TypedDict

import msgspec

from shardmill.jobs.models import State
from shardmill.jobs.record import Record, new_record

_UNREADABLE = object()
_Name = Annotated[str, msgspec.Meta(pattern="^[ -~]*$")]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class _Request(TypedDict):
    kind: str


class _Progress(TypedDict):
    phase: str
    done: int
    total: int
    unit: str
    rate: float
    eta_seconds: float | None
    counters: dict[str, int]


class _Error(TypedDict):
    type: str
    title: str
    detail: str
    field: str | None


class _Phase(TypedDict):
    name: str
    seconds: float


class _Sample(TypedDict):
    seconds: float
    phase: str
    unit: str
    rate: float


class _Step(TypedDict):
    step: int
    state: str
    source: str
    job: str | None
    detail: str | None


class _Columns(TypedDict, total=False):
    id: _Name
    kind: _Name
    parent: _Name | None
    state: State
    request: _Request
    labels: dict[str, str]
    progress: _Progress
    warnings: list[str]
    error: _Error | None
    phases: list[_Phase]
    throughput: list[_Sample]
    result: dict[str, Any] | None
    watch_steps: list[_Step] | None
    seconds_running: float
    created_at: _Time
    started_at: _Time | None
    finished_at: _Time | None


def decode(text: str | bytes) -> Any:
    """A JSON column's value. `salvaged` replaces one that could not be read."""
    try:
        return json.loads(text) if text.isascii() else _UNREADABLE  # all that we store is ASCII
    except (ValueError, AttributeError):
        return _UNREADABLE


def _is_sound(columns: Record) -> bool:
    try:
        msgspec.convert(columns, _Columns)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def salvaged(record: Record) -> Record:
    """The record, with blanks for its damaged columns, which `damaged` and a warning name."""
    checked = {name: record[name] for name in _Columns.__annotations__ if name in record}
    if _is_sound(checked):
        return record
    damaged = [name for name, value in checked.items() if not _is_sound({name: value})]
    blanks = new_record("unknown", {"kind": "unknown"}, 0)
    blanks |= {"state": "failed", "created_at": 0.0, "watch_steps": None}
    record = {**record, **{name: blanks[name] for name in damaged}, "damaged": damaged}
    warning = f"this job's stored record is damaged, and has lost its {', '.join(damaged)}"
    return {**record, "warnings": [*record.get("warnings", ()), warning]}
