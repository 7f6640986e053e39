"""Reads a whole checkpoint, and perhaps its conversion, and reports all that is wrong."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.torch_file import FILES_AT_ONCE, Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import read_user_patterns
from shardmill_workers.checkpoint.frameworks.interface import Wanted
from shardmill_workers.checkpoint.jobs.comparison import STALE_COPY, Reading, values_of
from shardmill_workers.checkpoint.jobs.pairing import find_converted, pair
from shardmill_workers.checkpoint.jobs.sources import Opened, find_original, find_source, read_found
from shardmill_workers.checkpoint.jobs.tags import Found
from shardmill_workers.checkpoint.requests import VerifyRequest
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.findings import explain_note
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, VerificationError, name_some
from shardmill_workers.pipeline.plan import Plan, Run
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.transfer.computed import CLOSE, DIFFERENT, INFINITE, NOT_A_NUMBER, OVERFLOW
from shardmill_workers.transfer.outputs import Output
from shardmill_workers.transfer.phases import Transfer

_MAY_BE_MASKS = ("/buffer", "/copy")


@dataclass
class _Findings:
    damaged: dict[str, str] = field(default_factory=dict)
    """By location."""
    missing_files: list[str] = field(default_factory=list)
    different: dict[str, str] = field(default_factory=dict)

    def add(self, error: DamagedFileError, location: str) -> None:
        if isinstance(error, MissingFilesError):
            self.missing_files += error.files
        else:
            self.damaged.setdefault(location, str(error))


def _differences(noted: Mapping[str, tuple[float, ...]]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, figures in noted.items():
        rows.append({"name": name, "problem": "differs"})
        if figures:
            absolute, relative = figures
            rows[-1]["problem"] += f" by up to {absolute:.3g} (relative: {relative:.3g})"
            finite = (figure if math.isfinite(figure) else None for figure in figures)
            rows[-1].update(zip(("absolute", "relative"), finite, strict=True))
    return rows


@dataclass(frozen=True, kw_only=True)
class _Verification(Plan):
    transfer: Transfer
    findings: _Findings
    buffers: frozenset[str]
    result: dict[str, Any]

    def _may_be_mask(self, name: str) -> bool:
        return name in self.buffers or name.partition(" (")[0].endswith(_MAY_BE_MASKS)

    async def execute(self, run: Run) -> dict[str, Any]:
        damaged, notes = await self.transfer.execute(run, "verify")
        damaged |= self.findings.damaged
        different: list[dict[str, Any]] = [
            {"name": n, "problem": why} for n, why in self.findings.different.items()
        ]
        close, far = notes.get(CLOSE, {}), notes.get(DIFFERENT, {})
        for name in close.keys() & far.keys():
            far[name] = tuple(map(max, far[name], close.pop(name)))
        different += _differences(far)
        different.sort(key=lambda found: found["name"])
        # Attention masks hold infinities on purpose.
        masks = [n for n in notes.get(INFINITE, ()) if self._may_be_mask(n)]
        non_finite = {*notes.get(INFINITE, ()), *notes.get(OVERFLOW, ())}.difference(masks)
        if masks:
            run.warn(f"buffers hold infinity, as a mask may: {name_some(masks)}")
        if stale := notes.get(STALE_COPY):
            run.warn(
                f"the model's own weights are not its master weights, rounded: {name_some(stale)}"
            )
        # What would fail a conversion: replicas that differ, or states that belong elsewhere.
        for kind in (kind for kind in notes if "{names}" in kind):
            different += ({"name": n, "problem": explain_note(kind, [n])} for n in notes[kind])
        problems = {
            "damaged": sorted(damaged),
            "missing": self.findings.missing_files,
            "NaN or infinity in": sorted(non_finite.union(notes.get(NOT_A_NUMBER, ()))),
            "different": [found["name"] for found in different],
        }
        result = self.result | {
            "ok": not any(problems.values()),
            "damaged": [{"file": file, "problem": damaged[file]} for file in sorted(damaged)],
            "missing_files": problems["missing"],
            "non_finite": problems["NaN or infinity in"],
            "different": different,
            "within_tolerance": _differences(close),
        }
        if result["ok"]:
            return result
        found = (f"{kind}: {name_some(names)}" for kind, names in problems.items() if names)
        error = VerificationError(f"verification failed; {'; '.join(found)}")
        error.result = result
        raise error


async def _read_each_file(found: Found, reader: Reader, findings: _Findings) -> Reading:
    """Without a description, tensors are known only by their files and keys."""

    async def tensors_of(file: FileInfo) -> dict[str, Tensor]:
        try:
            opened = await reader.open(file)
        except DamagedFileError as error:
            findings.add(error, file.location)
            return {}
        name = locations.relative(file.location, found.folder.location)
        return {
            f"{name}: storage {key}": Tensor(stored.dtype, (stored.count,), stored.data)
            for key, stored in opened.storages.items()
        }

    reading, files = Reading(), await found.framework.torch_files(found.folder)
    for tensors in await map_bounded(tensors_of, files, FILES_AT_ONCE):
        reading.scan(tensors)
    return reading


async def _read_opened(
    opened: Opened, other: Found | None, request: VerifyRequest, wanted: Wanted, findings: _Findings
) -> Reading:
    reading, source = Reading((request.atol, request.rtol)), opened.source
    if absent := source.state.absent:
        if any("*" in name for name in absent) and other is None:  # nothing says what they held
            findings.missing_files += absent
        else:
            reading.warnings.append(
                f"it converts, but its framework cannot load it without {name_some(absent)}"
            )
    if other is None:
        _, states = source.slices() or (None, {"": source.state})
        for label, state in states.items():
            reading.scan(values_of(state, label))
        reading.check_copies(source.copies())
        return reading
    try:
        await pair(reading, opened, other, request, wanted)
    except DamagedFileError as error:
        findings.add(error, other.folder.title)
    findings.different = reading.different
    return reading


async def plan_verification(request: VerifyRequest) -> Plan:
    found, findings, reader = await find_source(request), _Findings(), Reader(is_thorough=True)
    other = (
        await find_converted(request.converted, request.model_key) if request.converted else None
    )
    if other and locations.resolve(other.folder.title) == locations.resolve(found.folder.title):
        found = await find_original(request.source, found.folder)
    patterns = await read_user_patterns(request.tp_patterns)
    wanted = Wanted(
        optimizer=not (other and other.framework.is_last_resort and not other.folder.chosen),
        whole_tensors=other is not None,
        every_file=True,
        model_key=request.model_key,
        tp_patterns=patterns,
    )
    folder, warnings, buffers = found.folder, found.warnings, list[str]()
    try:
        opened = await read_found(found, wanted, reader)
    except DamagedFileError as error:
        named = next((f.location for f in reader.opened if str(error).startswith(f.location)), None)
        reading = await _read_each_file(found, reader := Reader(is_thorough=True), findings)
        if not any(location in str(error) for location in findings.damaged):
            findings.add(error, named or folder.title)
    else:
        warnings, buffers = opened.warnings, opened.source.state.named("buffer")
        with blame_file(folder.title):
            reading = await _read_opened(opened, other, request, wanted, findings)
    places = [folder.location, request.converted or folder.location]
    traits = storage.traits(max(places, key=locations.is_url))
    outputs = [Output("", [content]) for content in reading.contents if content.size]
    return _Verification(
        warnings=(*warnings, *reading.warnings),
        transfer=Transfer.plan(outputs, reader.sources, traits, None),
        findings=findings,
        buffers=frozenset(buffers),
        result={
            "source": folder.title,
            "converted": request.converted,
            "files": len(set(reader.opened)),
            "tensors": len(reading.contents),
        },
    )
