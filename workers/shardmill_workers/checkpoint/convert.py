"""Plans a conversion: reads the source's metadata, and lets a target lay out the files."""

import glob
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint import record
from shardmill_workers.checkpoint.destination import (
    find_pointers,
    find_replaced,
    owned_entries,
    refuse_overlap,
)
from shardmill_workers.checkpoint.files import crc_error, interpreting
from shardmill_workers.checkpoint.folder import name_some
from shardmill_workers.checkpoint.layouts.patterns import read_user_patterns
from shardmill_workers.checkpoint.layouts.tensor_parallel import require_equal_replicas
from shardmill_workers.checkpoint.merging import merge
from shardmill_workers.checkpoint.opening import Source, open_source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.shortcuts import (
    earlier_output,
    fitting_source,
    nothing_to_convert,
)
from shardmill_workers.checkpoint.targets import bundle, write_merged
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.targets.zero import write_zero
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.pipeline.plan import Destination, Plan, Run, fingerprint
from shardmill_workers.transfer.computed import OVERFLOW
from shardmill_workers.transfer.phases import Transfer

_NAMES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class _Conversion(Plan):
    transfer: Transfer
    result: dict[str, Any]
    buffers: frozenset[str]

    def forecast(self) -> dict[str, Any]:
        return self.result

    async def execute(self, run: Run) -> dict[str, Any]:
        outcome = await self.transfer.execute(run, "convert")
        if outcome.damaged:
            problems = name_some(map(crc_error, outcome.damaged))
            raise DamagedFileError(f"{problems}; copy it again, or use an earlier checkpoint")
        require_equal_replicas(outcome.notes)
        if overflowing := outcome.notes.get(OVERFLOW):
            problem = (
                "values overflow to infinity in the output's type, in "
                f"{name_some(overflowing, _NAMES_SHOWN)}; use bf16 or fp32"
            )
            if not self.buffers.issuperset(overflowing):  # masks hold huge values on purpose
                raise UnsupportedError(problem)
            run.warn(problem)
        return self.result


async def produce(
    source: Source, request: ConvertRequest, patterns: dict[str, Any] | None
) -> Product:
    checkpoint = source.checkpoint
    if checkpoint.unreadable and not request.trainable_only:
        raise UnsupportedError(checkpoint.unreadable)
    with interpreting(source.folder.location):
        if request.dp is not None:
            product = write_zero(checkpoint, request.dp, request.stage)
        else:
            product = write_merged(checkpoint, await merge(checkpoint, patterns), request)
    if product.result.get("adapter"):
        await bundle.add_adapter_config(product, source)
    if request.bundle:
        await (bundle.make_run_folder if product.pointer else bundle.add_model_files)(
            product, source
        )
    return product


async def plan_conversion(request: ConvertRequest) -> Plan:
    patterns = await read_user_patterns(request.tp_patterns)
    source = await open_source(request, whole_run=request.bundle)
    result = {
        "source": source.folder.location,
        "destination": request.destination,
        "format": request.format,
        "step": source.checkpoint.step,
        "if_needed": request.if_needed,
    }
    if request.if_needed and (found := await fitting_source(source, request)):
        return await nothing_to_convert(source, request, result | found)
    refuse_overlap(source, request)
    product = await produce(source, request, patterns)
    origin = record.origin(source.checkpoint, request, patterns, product.side_files)
    if request.if_needed and (found := await earlier_output(request, origin, product)):
        return await nothing_to_convert(source, request, result | found)

    pointers = await find_pointers(product.pointer, request.destination, request, product.warnings)
    if not request.is_drop_in:
        text = record.record_bytes(origin, product.outputs, product.result)
        product.add_marker(record.RECORD_FILE, text)
    traits = storage.traits(source.folder.location), storage.traits(request.destination)
    transfer = Transfer.plan(product.outputs, source.reader.entries, *traits)
    sizes = {"files": transfer.files, "bytes": transfer.size}
    return _Conversion(
        destination=Destination(
            request.destination,
            request.overwrite,
            tuple(map(glob.escape, product.markers)),
            owned_entries(request),
            pointers,
            transfer.size,
            tuple(output.name for output in product.outputs),
            await find_replaced(product, request),
        ),
        fingerprint=fingerprint(
            (origin, request.is_drop_in, transfer.signature), source.reader.opened
        ),
        warnings=(*source.warnings, *product.warnings),
        transfer=transfer,
        buffers=frozenset(
            p.name for s in source.checkpoint.shards for p in s.untrained if p.role == "buffer"
        ),
        result={
            **result,
            "folder": request.destination,
            "converted": True,
            **sizes,
            **product.result,
        },
    )
