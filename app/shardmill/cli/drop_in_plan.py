"""Plans a conversion with the habits of DeepSpeed's scripts.

They share their folder with other files and keep no record, so an earlier output is known by what
it holds.
"""

from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

from shardmill_workers.checkpoint.containers.folder import RECORD_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.universal import (
    OPTIMIZER_FILE,
    ORIGIN_KEY,
)
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import FILE_NAMES
from shardmill_workers.checkpoint.frameworks.huggingface.writing import LACKS_FROZEN
from shardmill_workers.checkpoint.jobs.convert import plan_files
from shardmill_workers.checkpoint.jobs.destination import (
    checked_replacement,
    held_files,
    refuse_overlap,
)
from shardmill_workers.checkpoint.jobs.producing import produce, wanted_for
from shardmill_workers.checkpoint.jobs.provenance import origin, recorded_files
from shardmill_workers.checkpoint.jobs.sources import find_source, read_found
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.small_files import read_json_object
from shardmill_workers.pipeline import areas
from shardmill_workers.pipeline.plan import Plan
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import FileInfo

_SHARD_NUMBER = "[0-9]" * 5
_UNREADABLE = (DamagedFileError, LookupError, TypeError, ValueError, AttributeError)


def _weight_files(format: str) -> tuple[str, ...]:
    stem, extension = FILE_NAMES[format]
    shards = f"{stem}-{_SHARD_NUMBER}-of-{_SHARD_NUMBER}{extension}"
    return stem + extension, f"{stem}{extension}.index.json", shards


def _owned(format: str) -> tuple[str, ...]:
    if format == "universal":
        return "zero", "mp_rank_*_model_states.pt", "zero_pp_rank_*_model_states.pt", RECORD_FILE
    return *_weight_files(format), RECORD_FILE


async def _earlier_universal(held: dict[str, FileInfo]) -> set[str]:
    with suppress(*_UNREADABLE):
        saved = (await Reader().open(held[f"zero/{OPTIMIZER_FILE}"])).tree[ORIGIN_KEY]
        folders = {f"zero/{name}" for name in saved["shapes"]}
        states = {n for n in held if n.endswith(".pt") and n.rpartition("/")[0] in folders}
        return states | {name for name in held if fnmatchcase(name, "*mp_rank_*_model_states.pt")}
    return set()


async def _earlier_weights(held: dict[str, FileInfo], files: OutputFiles, format: str) -> set[str]:
    """The same weights in fp32, cut into other files."""
    single, index, _ = _weight_files(format)
    size, found = files.result["weight_bytes"], set()
    if single in held and 0 < held[single].size - size < KIB * (1 + files.result["tensors"]):
        found.add(single)
    with suppress(*_UNREADABLE):
        listed = await read_json_object(held[index])
        if listed["metadata"] == {"total_size": size}:
            found |= {index, *listed["weight_map"].values()}
    return found


async def _replaced(files: OutputFiles, request: ConvertRequest) -> tuple[str, ...]:
    held = await held_files(request.destination, files.rivals)
    recorded = await recorded_files(request.destination)
    earlier = await (
        _earlier_universal(held)
        if request.format == "universal"
        else _earlier_weights(held, files, request.format)
    )
    own = {name for name in (*earlier, *recorded) if areas.is_owned(name, _owned(request.format))}
    if not (own | {output.name for output in files.outputs}) & (recorded - {RECORD_FILE}):
        own.discard(RECORD_FILE)  # it is of another output, which stays
    return checked_replacement(files, request, held, own)


def _as_exported(state: TrainingState, request: ConvertRequest) -> TrainingState:
    """zero_to_fp32 keeps buffers, makes no adapter, and repeats tied tensors in safetensors."""
    state = replace(state, excludes_frozen=False)
    if request.trainable_only:
        kept = [parameter for parameter in state.parameters if parameter.role != "frozen"]
        state = replace(state, parameters=kept, no_untrained=None)
    if request.format == "safetensors":
        stored = {parameter.name: parameter for parameter in state.parameters}
        twins = [
            replace(stored[to], name=name) for name, to in state.aliases.items() if to in stored
        ]
        state = replace(state, parameters=state.parameters + twins, aliases={})
    return state


async def plan(request: ConvertRequest) -> Plan:
    opened = await read_found(await find_source(request), wanted_for(request, None))
    source, state = opened.source, opened.source.state
    refuse_overlap(source, opened.reader, request, may_hold_source=True)
    if request.format == "universal":
        is_flat = source.facts.get("stage") == 3 and source.facts["tp"] == 1
        files = await produce(source, replace(request, bare=is_flat), opened.reader)
    else:
        exported = replace(source, state=_as_exported(state, request))
        files = await produce(exported, replace(request, trainable_only=False), opened.reader)
        if state.excludes_frozen and not request.trainable_only:
            files.warnings.append(LACKS_FROZEN)
    replaced, identity = await _replaced(files, request), origin(state, request, None, ())
    return await plan_files(opened, request, files, identity, replaced, _owned(request.format))
