"""Reads a whole checkpoint, and perhaps its conversion, and reports all that is wrong."""

from dataclasses import dataclass, field
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.checks.comparison import Comparison, is_conversion
from shardmill_workers.checkpoint.checks.values import (
    COPY,
    DIFFERENT,
    STALE_COPY,
    Reading,
    shard_values,
)
from shardmill_workers.checkpoint.files import FILES_AT_ONCE, Reader, TorchFile, interpreting
from shardmill_workers.checkpoint.folder import MissingFilesError, TagFolder, name_some
from shardmill_workers.checkpoint.layouts import describe
from shardmill_workers.checkpoint.layouts.patterns import read_user_patterns
from shardmill_workers.checkpoint.layouts.tensor_parallel import REPLICAS_DIFFER, STAGES_DIFFER
from shardmill_workers.checkpoint.layouts.universal import state_files
from shardmill_workers.checkpoint.opening import Source, find_original, find_source
from shardmill_workers.checkpoint.requests import VerifyRequest
from shardmill_workers.checkpoint.tensors import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import DamagedFileError, ShardmillError
from shardmill_workers.pipeline.plan import Plan, Run
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.transfer.computed import INFINITE, NOT_A_NUMBER, OVERFLOW
from shardmill_workers.transfer.outputs import Output
from shardmill_workers.transfer.phases import Transfer

_MAY_BE_MASKS = ("/buffer", f"/{COPY}")


class _FindingsError(ShardmillError):
    """Fails the job, and gives it a result all the same."""

    result: dict[str, Any]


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


@dataclass(frozen=True, kw_only=True)
class _Verification(Plan):
    transfer: Transfer
    findings: _Findings
    result: dict[str, Any]

    async def execute(self, run: Run) -> dict[str, Any]:
        outcome = await self.transfer.execute(run, "verify")
        damaged, notes = dict(self.findings.damaged), outcome.notes
        for entry in outcome.damaged:
            damaged.setdefault(entry.file.location, f"its entry {entry.name} fails its CRC")
        different = self.findings.different | dict.fromkeys(notes.get(DIFFERENT, ()), "differs")
        # Attention masks hold infinities on purpose.
        masks = [n for n in notes.get(INFINITE, ()) if n.partition(" (")[0].endswith(_MAY_BE_MASKS)]
        non_finite = {*notes.get(INFINITE, ()), *notes.get(OVERFLOW, ())}.difference(masks)
        if masks:
            run.warn(f"buffers hold infinity, as a mask may: {name_some(masks)}")
        if stale := notes.get(STALE_COPY):
            run.warn(
                f"the model's own weights are not its master weights, rounded: {name_some(stale)}"
            )
        if replicas := [*notes.get(REPLICAS_DIFFER, ()), *notes.get(STAGES_DIFFER, ())]:
            run.warn(f"replicas that should be equal differ: {name_some(replicas)}")
        problems = {
            "damaged": sorted(damaged),
            "missing": self.findings.missing_files,
            "NaN or infinity in": sorted(non_finite.union(notes.get(NOT_A_NUMBER, ()))),
            "different": sorted(different),
        }
        result = self.result | {
            "ok": not any(problems.values()),
            "damaged": [{"file": file, "problem": damaged[file]} for file in sorted(damaged)],
            "missing_files": problems["missing"],
            "non_finite": problems["NaN or infinity in"],
            "different": [{"name": name, "problem": different[name]} for name in sorted(different)],
        }
        if result["ok"]:
            return result
        found = (f"{kind}: {name_some(names)}" for kind, names in problems.items() if names)
        error = _FindingsError(f"verification failed; {'; '.join(found)}")
        error.result = result
        raise error


async def _read_each_file(folder: TagFolder, reader: Reader, findings: _Findings) -> Reading:
    """Without a description, tensors are known only by their files and keys."""

    async def open_one(file: FileInfo) -> TorchFile | None:
        try:
            return await reader.open(file)
        except DamagedFileError as error:
            findings.add(error, file.location)
            return None

    files = folder.torch_files + list((await state_files(folder)).values())
    reading = Reading()
    for file in filter(None, await map_bounded(open_one, files, FILES_AT_ONCE)):
        name = locations.relative(file.location, folder.location)
        reading.scan(
            {
                f"{name}: storage {key}": Tensor(stored.dtype, (stored.count,), stored.data)
                for key, stored in file.storages.items()
            }
        )
    return reading


async def _read_described(source: Source, request: VerifyRequest, findings: _Findings) -> Reading:
    reading, checkpoint = Reading(), source.checkpoint
    if request.converted is None:
        reading.scan(shard_values(checkpoint))
        reading.check_model_copies(checkpoint)
        return reading
    patterns = await read_user_patterns(request.tp_patterns)
    try:
        comparison = Comparison(checkpoint, patterns, source.reader, reading)
        await comparison.add(request.converted)
        await comparison.add_side_files(source, request.converted)
    except DamagedFileError as error:
        findings.add(error, request.converted)
    findings.different = reading.different
    return reading


async def plan_verification(request: VerifyRequest) -> Plan:
    found = await find_source(request.source, request.tag)
    if request.converted and await is_conversion(found.folder, request.converted):
        found = await find_original(request.source, found.folder)
    folder, findings, reader = found.folder, _Findings(), Reader(is_thorough=True)
    try:
        checkpoint = await describe(folder, reader, every_file=True)
    except DamagedFileError as error:
        reader = Reader(is_thorough=True)
        reading = await _read_each_file(folder, reader, findings)
        if not any(location in str(error) for location in findings.damaged):
            named = (f.location for f in reader.opened if str(error).startswith(f.location))
            findings.add(error, next(named, folder.location))
    else:
        found.warnings += checkpoint.warnings
        if checkpoint.is_pipeline and request.converted is None:
            findings.missing_files += checkpoint.absent
        elif checkpoint.absent:
            found.warnings.append(
                f"it converts, but DeepSpeed cannot load it without {name_some(checkpoint.absent)}"
            )
        with interpreting(folder.location):
            reading = await _read_described(
                Source(folder, checkpoint, reader, []), request, findings
            )
    places = [folder.location, request.converted or folder.location]
    traits = storage.traits(max(places, key=locations.is_url))
    outputs = [Output("", [content]) for content in reading.contents if content.size]
    return _Verification(
        warnings=(*found.warnings, *reading.warnings),
        transfer=Transfer.plan(outputs, reader.entries, traits, None),
        findings=findings,
        result={
            "source": folder.location,
            "converted": request.converted,
            "files": len(set(reader.opened)),
            "tensors": len(reading.contents),
        },
    )
