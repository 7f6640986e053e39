"""Where a conversion may write, what it replaces there, and what appears beside it."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import LATEST
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.jobs.provenance import read_record, recorded_files
from shardmill_workers.checkpoint.jobs.tags import read_pointer
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import ShardmillError, name_some
from shardmill_workers.pipeline import pointers
from shardmill_workers.pipeline.plan import Pointer
from shardmill_workers.storage import FileInfo, locations


def refuse_overlap(
    source: Source, reader: Reader, request: ConvertRequest, *, may_hold_source: bool = False
) -> None:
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
    if is_inside or (holds_source and not may_hold_source):
        raise ShardmillError(
            f"the destination {request.destination} overlaps the source {folder.title}; "
            "choose a folder beside the source, or elsewhere"
        )


async def _is_of_watch(parent: str, name: str, mark: str) -> bool:
    """A mark starts with its watch's name."""
    is_beside = locations.is_safe_relative(name)
    record = await read_record(locations.join(parent, name)) if is_beside else None
    return str((record or {}).get("watch")).partition(":")[0] == mark.partition(":")[0]


async def find_pointers(
    file_name: str | None, folder: str, request: ConvertRequest, warnings: list[str]
) -> tuple[Pointer, ...]:
    parent, name = locations.parent(folder), locations.name(folder)
    if file_name is None or parent == folder:
        return ()
    pointer = locations.join(parent, file_name)
    if file_name != LATEST:
        return (Pointer(pointer, name),)
    try:
        text, existing = await pointers.text_of(pointer), await storage.stat(pointer)
        named = await read_pointer(existing) if existing and not request.set_latest else name
    except ShardmillError as error:
        if request.set_latest:
            return (Pointer(pointer, name),)
        warnings.append(f"no `latest` was written: {error}")
        return ()
    if request.watch and await _is_of_watch(parent, named, request.watch):
        return (Pointer(pointer, name, text),)  # the watch may remove what it names now
    if named != name:
        warnings.append(
            f"{pointer} was left alone, so DeepSpeed will still follow it to {named!r:.200}; "
            f"load with tag={name!r}, or convert with --set-latest"
        )
    # The run may save a later step meanwhile.
    return () if existing and not request.set_latest else (Pointer(pointer, name, text),)


async def held_files(folder: str, rivals: list[str]) -> dict[str, FileInfo]:
    """The files of the destination, as deep as `rivals` look."""
    listing = await storage.list_folder(folder)
    files = listing.files
    for below in listing.folders:
        name = locations.name(below)
        tops = (pattern.partition("/")[0] for pattern in rivals if "/" in pattern)
        if not name.startswith(".") and any(fnmatchcase(name, top) for top in tops):
            files += await storage.walk(below)
    return {locations.relative(file.location, folder): file for file in files}


def checked_replacement(
    files: OutputFiles, request: ConvertRequest, held: Iterable[str], replaced: set[str]
) -> tuple[str, ...]:
    """Refuses to leave any file that would load with the new output."""
    left = set(held) - replaced - {output.name for output in files.outputs}
    if rivals := sorted(name for name in left if _is_rival(name, files.rivals)):
        raise ShardmillError(
            f"{request.destination} holds {name_some(rivals)}, which no earlier output lists and "
            "which would be loaded with the new one, in its place, or no longer; move that away, "
            "or choose another destination"
        )
    return tuple(sorted(filter(locations.is_safe_relative, replaced)))


async def find_replaced(files: OutputFiles, request: ConvertRequest) -> tuple[str, ...]:
    """An earlier output's files."""
    if not request.overwrite:
        return ()
    held = await held_files(request.destination, files.rivals)
    return checked_replacement(files, request, held, await recorded_files(request.destination))


def _is_rival(name: str, patterns: list[str]) -> bool:
    """A pattern holds at its own depth; one that ends in /* at any."""
    return any(
        fnmatchcase(name, pattern)
        and (pattern.endswith("/*") or name.count("/") == pattern.count("/"))
        for pattern in patterns
    )
