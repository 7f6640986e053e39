"""Reads a stored job as far as it is sound, so that a damaged one harms no other."""

import json
from types import GenericAlias
from typing import Annotated, Any, TypedDict

import msgspec
from pydantic import BaseModel

from shardmill.jobs.job_view import Record, new_record
from shardmill.jobs.models import JobError, JobProgress, PhaseTime, RateSample, State, WatchStep

_UNREADABLE = object()
_Name = Annotated[str, msgspec.Meta(pattern="^[ -~]*$")]
_Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class _Request(TypedDict):
    kind: str


def _stored(model: type[BaseModel]) -> Any:
    """The fields that an answer's model cannot do without, as a type that msgspec checks."""
    fields = {name: f.annotation for name, f in model.model_fields.items() if f.is_required()}
    return TypedDict(model.__name__, fields)  # type: ignore[operator]


_TYPES: dict[str, Any] = {
    "id": _Name,
    "kind": _Name,
    "parent": _Name | None,
    "state": State,
    "request": _Request,
    "labels": dict[str, str],
    "progress": _stored(JobProgress),
    "warnings": list[str],
    "error": _stored(JobError) | None,
    "phases": GenericAlias(list, _stored(PhaseTime)),
    "throughput": GenericAlias(list, _stored(RateSample)),
    "result": dict[str, Any] | None,
    "watch_steps": GenericAlias(list, _stored(WatchStep)) | None,
    "seconds_running": float,
    "created_at": _Time,
    "started_at": _Time | None,
    "finished_at": _Time | None,
}
_Columns = TypedDict("_Columns", _TYPES, total=False)  # type: ignore[misc]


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
    checked = {name: record[name] for name in _TYPES if name in record}
    if _is_sound(checked):
        return record
    damaged = [name for name, value in checked.items() if not _is_sound({name: value})]
    blanks = new_record("unknown", {"kind": "unknown"}, 0)
    blanks |= {"state": "failed", "created_at": 0.0, "watch_steps": None}
    record = {**record, **{name: blanks[name] for name in damaged}, "damaged": damaged}
    warning = f"this job's stored record is damaged, and has lost its {', '.join(damaged)}"
    return {**record, "warnings": [*record.get("warnings", ()), warning]}
