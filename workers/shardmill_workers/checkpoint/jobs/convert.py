"""Plans a conversion: reads the source's metadata, and lets a framework lay out the files."""

import glob
from dataclasses import dataclass, replace
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import read_user_patterns
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs import provenance
from shardmill_workers.checkpoint.jobs.destination import (
    find_pointers,
    find_replaced,
    refuse_overlap,
)
from shardmill_workers.checkpoint.jobs.producing import produce, wanted_for
from shardmill_workers.checkpoint.jobs.sources import Opened, find_source, read_found
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.tensor.findings import explain_note
from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError, name_some
from shardmill_workers.pipeline.plan import Destination, Plan, Run, fingerprint
from shardmill_workers.step_field import has_step, with_step
from shardmill_workers.storage.scope import require_allowed
from shardmill_workers.transfer.computed import OVERFLOW
from shardmill_workers.transfer.phases import Transfer

_OVERFLOW = "values overflow to infinity in the output's type, in {names}; use bf16 or fp32"


@dataclass(frozen=True, kw_only=True)
class _Conversion(Plan):
    transfer: Transfer
    result: dict[str, Any]
    masks: frozenset[str]

    def forecast(self) -> dict[str, Any]:
        return self.result

    async def execute(self, run: Run) -> dict[str, Any]:
        damaged, notes = await self.transfer.execute(run, "convert")
        if damaged:
            problems = name_some(f"{file} is damaged: {why}" for file, why in damaged.items())
            raise DamagedFileError(f"{problems}; copy it again, or use an earlier checkpoint")
        found = [explain_note(_OVERFLOW if k == OVERFLOW else k, list(notes[k])) for k in notes]
        # Masks hold huge values on purpose.
        if notes.keys() - {OVERFLOW} or not self.masks.issuperset(notes.get(OVERFLOW, ())):
            raise UnsupportedError("\n".join(found))
        for problem in found:
            run.warn(problem)
        return self.result


def _for_step_of(source: Source, request: ConvertRequest) -> ConvertRequest:
    step, title = provenance.step_of_run(source), source.folder.title
    if request.expected_step not in (None, step):
        raise ShardmillError(f"{title} is now of step {step}, not of {request.expected_step}")
    if not has_step(request.destination):
        return request
    if step is None:
        raise ShardmillError(
            f"{title} does not say its step; leave {{step}} out of the destination"
        )
    require_allowed(destination := with_step(request.destination, step))
    return replace(request, destination=destination)


def _heading(opened: Opened, request: ConvertRequest) -> dict[str, Any]:
    source = opened.source
    return {
        "source": source.folder.title,
        "framework": opened.framework.name,
        "destination": request.destination,
        "format": request.format,
        "step": source.state.step,
        "if_needed": request.if_needed,
    }


async def plan_conversion(request: ConvertRequest) -> Plan:
    patterns = await read_user_patterns(request.tp_patterns)
    found = await find_source(request, whole_run=request.bundle)
    opened = await read_found(found, wanted_for(request, patterns))
    source, reader = opened.source, opened.reader
    request = _for_step_of(source, request)
    history, heading = provenance.history(source, reader.opened, request), _heading(opened, request)
    if request.if_needed:
        from shardmill_workers.checkpoint.jobs import if_needed

        if fitting := await if_needed.fitting_source(source, request):
            return await if_needed.nothing_to_convert(opened, request, heading | fitting)
    refuse_overlap(source, reader, request)
    files = await produce(source, request, reader)
    origin = provenance.origin(source.state, request, patterns, files.side_files)
    if request.if_needed and (earlier := await if_needed.earlier_output(request, origin, files)):
        return await if_needed.nothing_to_convert(opened, request, heading | files.advice | earlier)
    record = provenance.record_bytes(origin | history, files.outputs, files.result)
    files.add_marker(RECORD_FILE, record)
    replaced = await find_replaced(files, request)
    return await plan_files(opened, request, files, origin | history, replaced)


async def plan_files(
    opened: Opened,
    request: ConvertRequest,
    files: OutputFiles,
    identity: object,
    replaced: tuple[str, ...],
    owns: tuple[str, ...] | None = None,
) -> Plan:
    """A job resumes only under the same `identity`. Without `owns`, it has the whole folder."""
    source, reader = opened.source, opened.reader
    pointers = await find_pointers(files.pointer, request.destination, request, files.warnings)
    traits = storage.traits(source.folder.location), storage.traits(request.destination)
    transfer = Transfer.plan(files.outputs, reader.sources, *traits)
    return _Conversion(
        destination=Destination(
            request.destination,
            request.overwrite,
            tuple(map(glob.escape, files.markers)),
            owns,
            pointers,
            transfer.size,
            tuple(output.name for output in files.outputs),
            replaced,
        ),
        fingerprint=fingerprint((identity, transfer.signature), reader.opened),
        warnings=(*opened.warnings, *files.warnings),
        transfer=transfer,
        masks=frozenset(name for name in source.state.named("buffer") if "mask" in name.lower()),
        result={
            **_heading(opened, request),
            **files.advice,
            "folder": request.destination,
            "converted": True,
            "left_out": files.holds.left_out if files.holds else [],
            "files": transfer.files,
            "bytes": transfer.size,
            **files.result,
        },
    )
