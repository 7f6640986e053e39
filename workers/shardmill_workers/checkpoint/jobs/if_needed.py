"""`--if-needed`: the two cases in which there is nothing to convert."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.architectures.prefixes import names_in
from shardmill_workers.checkpoint.containers.folder import LATEST, LATEST_UNIVERSAL, Folder
from shardmill_workers.checkpoint.containers.model_files import CONFIG_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.jobs import provenance
from shardmill_workers.checkpoint.jobs.destination import find_pointers
from shardmill_workers.checkpoint.jobs.frameworks import writer_of
from shardmill_workers.checkpoint.jobs.sources import Opened
from shardmill_workers.checkpoint.jobs.tags import read_pointer
from shardmill_workers.checkpoint.requests import WEIGHT_FORMATS, ConvertRequest
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.pipeline.plan import FinishedPlan, Plan, Pointer, Run
from shardmill_workers.pipeline.pointers import write_pointers
from shardmill_workers.storage import locations
from shardmill_workers.transfer.content import Joined
from shardmill_workers.transfer.fetching import peek

POINTERS = {"universal": LATEST_UNIVERSAL, "zero": LATEST}


def _fits(source: Source, request: ConvertRequest) -> bool:
    facts = source.facts
    if isinstance(native := source.state.native, Checkpoint) and native.layout == "universal":
        # For another stage than its own, the loader's faults are yet to be checked.
        loads = request.stage in (None, 3 if native.is_bare else native.stage)
        return request.format == "universal" and loads and not (request.bare or request.model)
    if facts["layout"] == "verl":
        return request.format == "verl" and request.dp == facts["dp"]
    is_same = (
        request.format == "zero" and "stage" in facts and request.stage in (None, facts["stage"])
    )
    has_ranks = is_same and (request.dp == facts["dp"] or facts["layout"] == "stage0")
    return has_ranks and not source.state.absent


async def fitting_source(source: Source, request: ConvertRequest) -> dict[str, Any] | None:
    if not _fits(source, request):
        return None
    if (
        request.bundle and request.format in POINTERS
    ):  # the framework will follow the run folder's pointer
        pointer = await storage.stat(locations.join(source.home, POINTERS[request.format]))
        if pointer is None or await read_pointer(pointer) != source.folder.name:
            return None
    folder = source.home if request.bundle else source.folder.location
    return {"folder": folder, "converted": False}


@dataclass(frozen=True, kw_only=True)
class _Repointing(FinishedPlan):
    pointers: tuple[Pointer, ...]

    async def execute(self, run: Run) -> dict[str, Any]:
        await write_pointers(self.pointers, uuid.uuid4().hex, run.warn)
        return self.result


async def nothing_to_convert(
    opened: Opened, request: ConvertRequest, result: dict[str, Any]
) -> Plan:
    """The pointer is left as a conversion would have left it, at the folder to load."""
    folder, warnings = result["folder"], list(opened.warnings)
    is_beside = locations.parent(folder) == locations.parent(request.destination)
    is_wanted = (
        is_beside and not request.bundle and (folder == request.destination or request.set_latest)
    )
    name = POINTERS.get(request.format) if is_wanted else None
    pointers = await find_pointers(name, folder, request, warnings)
    return _Repointing(result=result, warnings=tuple(warnings), pointers=pointers)


async def _has_same_names(request: ConvertRequest, planned: OutputFiles) -> bool:
    """A bundle that kept a wrapper's names loads as random weights."""
    if not (request.bundle and request.format in WEIGHT_FORMATS and planned.holds):
        return True
    if planned.result["adapter"]:
        return True
    folder = await Folder.read(request.destination)
    with suppress(DamagedFileError):
        saved = await writer_of(request.format).read(folder, Reader(), Wanted(optimizer=False))
        return {parameter.name for parameter in planned.holds.parameters} <= set(
            names_in(saved.state)
        )
    return False


async def earlier_output(
    request: ConvertRequest, origin: dict[str, Any], planned: OutputFiles
) -> dict[str, Any] | None:
    """One that was made from the same data with the same options, and has all its files."""
    saved = await provenance.read_record(request.destination)
    if saved is None or any(saved.get(key) != value for key, value in origin.items()):
        return None
    found = await storage.walk(request.destination)
    files = {locations.relative(file.location, request.destination): file for file in found}
    if any(name not in files or files[name].size != size for name, size in saved["files"].items()):
        return None
    # An output of the first release may be laid out otherwise; --overwrite brings it up to date.
    may_differ = provenance.is_first_layout(saved) and not request.overwrite
    if saved["files"].keys() != {output.name for output in planned.outputs} and not may_differ:
        return None
    if provenance.is_first_layout(saved) and not await _has_same_names(request, planned):
        return None
    for output in planned.side_files:
        if may_differ and (output.name not in saved["files"] or output.name == CONFIG_FILE):
            continue
        if output.size <= provenance.MOST_COMPARED_BYTES:
            expected = b"".join(await peek([Joined(output.contents())], output.size))
            if expected != bytes(await storage.read(files[output.name])):
                return None
    return {"folder": request.destination, "converted": False, **saved["result"]}
