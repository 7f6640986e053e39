"""Where a conversion may write, and what appears beside it."""

from shardmill_workers import storage
from shardmill_workers.checkpoint.folder import TagFolder
from shardmill_workers.checkpoint.locating import read_pointer
from shardmill_workers.checkpoint.opening import Source
from shardmill_workers.checkpoint.record import RECORD_FILE
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets import zero
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.targets.weights import FILE_NAMES
from shardmill_workers.errors import ShardmillError
from shardmill_workers.storage import locations

_SHARD_NUMBER = "[0-9]" * 5


def refuse_overlap(source: Source, request: ConvertRequest) -> None:
    """A drop-in command replaces only its own files, so it may write in the run folder."""
    destination = locations.resolve(request.destination)
    tag = locations.resolve(source.folder.location)
    # The tag folder's files may be links, as in a download cache.
    places = [tag, *(locations.resolve(file.location) for file in source.folder.torch_files)]
    holds_source = any(locations.is_within(place, destination) for place in places)
    holds_source |= locations.is_within(source.folder.location, request.destination)
    if locations.is_within(destination, tag) or (holds_source and not request.is_drop_in):
        raise ShardmillError(
            f"the destination {request.destination} overlaps the source {source.folder.location}; "
            "choose a folder beside the source, or elsewhere"
        )


async def find_pointers(
    file_name: str | None, folder: str, request: ConvertRequest, warnings: list[str]
) -> tuple[tuple[str, str], ...]:
    parent, name = locations.parent(folder), locations.name(folder)
    if file_name is None or parent == folder:
        return ()
    pointer = locations.join(parent, file_name)
    if file_name == zero.POINTER and not request.set_latest:
        try:
            existing = await storage.stat(pointer)
            named = await read_pointer(existing) if existing else name
        except ShardmillError as error:
            warnings.append(f"no `latest` was written: {error}")
            return ()
        if named != name:
            warnings.append(
                f"{pointer} was left alone, so DeepSpeed will still follow it to {named!r:.200}; "
                f"load with tag={name!r}, or convert with --set-latest"
            )
        if existing:
            return ()
    return ((pointer, name),)


def _weight_files(format: str) -> tuple[str, ...]:
    stem, extension = FILE_NAMES[format]
    shards = f"{stem}-{_SHARD_NUMBER}-of-{_SHARD_NUMBER}{extension}"
    return stem + extension, f"{stem}{extension}.index.json", shards


async def owned_entries(product: Product, request: ConvertRequest) -> tuple[str, ...] | None:
    """What a drop-in command replaces in its folder. Any other conversion has it all."""
    if not request.is_drop_in:
        return None
    folder = await TagFolder.read(request.destination)
    if request.format == "universal":
        if folder.optimizer_files:
            raise ShardmillError(
                f"{folder.location} holds another checkpoint, whose model states would be lost; "
                "choose another folder"
            )
        return "zero", "mp_rank_*_model_states.pt", "zero_pp_rank_*_model_states.pt", RECORD_FILE
    if request.format == "torch" and any(map(folder.file, _weight_files("safetensors"))):
        product.warnings.append(
            f"{folder.location} also has safetensors weights, which from_pretrained prefers to "
            "the new ones; remove them, or pass --safe_serialization"
        )
    return *_weight_files(request.format), RECORD_FILE
