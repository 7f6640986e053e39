"""Where a conversion may write, what it replaces there, and what appears beside it."""

import json
from contextlib import suppress
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import RECORD_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.universal import (
    OPTIMIZER_FILE,
    ORIGIN_KEY,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing import zero
from shardmill_workers.checkpoint.frameworks.huggingface.reading import FILE_NAMES
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs.locating import read_pointer
from shardmill_workers.checkpoint.jobs.provenance import recorded_files
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import DamagedFileError, ShardmillError, name_some
from shardmill_workers.pipeline import areas, pointers
from shardmill_workers.pipeline.plan import Pointer
from shardmill_workers.sizes import KIB
from shardmill_workers.storage import FileInfo, locations

_SHARD_NUMBER = "[0-9]" * 5
_UNREADABLE = (DamagedFileError, LookupError, TypeError, ValueError, AttributeError)


def refuse_overlap(source: Source, reader: Reader, request: ConvertRequest) -> None:
    """A drop-in command replaces only its own files, so it may write in the run folder."""
    destination, folder = locations.resolve(request.destination), source.folder
    own = locations.resolve(folder.title)
    # The checkpoint's files may be links, as in a download cache.
    places = [own, *(locations.resolve(file.location) for file in reader.opened)]
    holds_source = any(locations.is_within(place, destination) for place in places)
    holds_source |= locations.is_within(folder.title, request.destination)
    is_inside = locations.is_within(destination, own) and source.facts["layout"] not in (
        "folder",
        "adapter",
    )
    if is_inside or (holds_source and not request.is_drop_in):
        raise ShardmillError(
            f"the destination {request.destination} overlaps the source {folder.title}; "
            "choose a folder beside the source, or elsewhere"
        )


async def find_pointers(
    file_name: str | None, folder: str, request: ConvertRequest, warnings: list[str]
) -> tuple[Pointer, ...]:
    parent, name = locations.parent(folder), locations.name(folder)
    if file_name is None or parent == folder:
        return ()
    pointer = locations.join(parent, file_name)
    if file_name != zero.POINTER:
        return (Pointer(pointer, name),)
    try:
        text, existing = await pointers.text_of(pointer), await storage.stat(pointer)
        named = await read_pointer(existing) if existing and not request.set_latest else name
    except ShardmillError as error:
        if request.set_latest:
            return (Pointer(pointer, name),)
        warnings.append(f"no `latest` was written: {error}")
        return ()
    if named != name:
        warnings.append(
            f"{pointer} was left alone, so DeepSpeed will still follow it to {named!r:.200}; "
            f"load with tag={name!r}, or convert with --set-latest"
        )
    # The run may save a later step meanwhile.
    return () if existing and not request.set_latest else (Pointer(pointer, name, text),)


def _weight_files(format: str) -> tuple[str, ...]:
    stem, extension = FILE_NAMES[format]
    shards = f"{stem}-{_SHARD_NUMBER}-of-{_SHARD_NUMBER}{extension}"
    return stem + extension, f"{stem}{extension}.index.json", shards


def owned_entries(request: ConvertRequest) -> tuple[str, ...] | None:
    """A drop-in command shares its folder. Any other conversion has it all."""
    if not request.is_drop_in:
        return None
    if request.format == "universal":
        return "zero", "mp_rank_*_model_states.pt", "zero_pp_rank_*_model_states.pt", RECORD_FILE
    return *_weight_files(request.format), RECORD_FILE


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
        listed = json.loads(bytes(await storage.read(held[index])))
        if listed["metadata"] == {"total_size": size}:
            found |= {index, *listed["weight_map"].values()}
    return found


async def _held(folder: str, rivals: list[str]) -> dict[str, FileInfo]:
    """The files of the destination, as deep as `rivals` look."""
    listing = await storage.list_folder(folder)
    files = listing.files
    for below in listing.folders:
        name = locations.name(below)
        tops = (pattern.partition("/")[0] for pattern in rivals if "/" in pattern)
        if not name.startswith(".") and any(fnmatchcase(name, top) for top in tops):
            files += await storage.walk(below)
    return {locations.relative(file.location, folder): file for file in files}


async def find_replaced(files: OutputFiles, request: ConvertRequest) -> tuple[str, ...]:
    """An earlier output's files. Refuses to leave any that would load with the new output."""
    if not request.overwrite:
        return ()
    held = await _held(request.destination, files.rivals)
    written = {output.name for output in files.outputs}
    replaced = await recorded_files(request.destination)
    if request.is_drop_in:  # it keeps no record of its own, as the scripts do not
        earlier = await (
            _earlier_universal(held)
            if request.format == "universal"
            else _earlier_weights(held, files, request.format)
        )
        owns = owned_entries(request)
        own = {name for name in (*earlier, *replaced) if areas.is_owned(name, owns)}
        replaced = own if (own | written) & (replaced - {RECORD_FILE}) else own - {RECORD_FILE}
    left = held.keys() - replaced - written
    if rivals := sorted(name for name in left if _is_rival(name, files.rivals)):
        raise ShardmillError(
            f"{request.destination} holds {name_some(rivals)}, which no earlier output lists and "
            "which would be loaded with the new one, or in its place; move that away, or choose "
            "another destination"
        )
    return tuple(sorted(filter(locations.is_safe_relative, replaced)))


def _is_rival(name: str, patterns: list[str]) -> bool:
    """A pattern holds at its own depth; one that ends in /* at any."""
    return any(
        fnmatchcase(name, pattern)
        and (pattern.endswith("/*") or name.count("/") == pattern.count("/"))
        for pattern in patterns
    )
