"""Brings a framework's own files along, from the folder that holds the source's tag folder."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from shardmill_workers import storage
from shardmill_workers.checkpoint.folder import TagFolder, name_some
from shardmill_workers.checkpoint.opening import Source
from shardmill_workers.checkpoint.record import RECORD_FILE
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.errors import ShardmillError, StorageError
from shardmill_workers.storage import FileInfo, Listing, locations
from shardmill_workers.transfer.outputs import Output

_ITERATION_FILE = "latest_checkpointed_iteration.txt"
_ADAPTER_CONFIG = "adapter_config.json"
_POINTERS = ("latest", "latest_universal", _ITERATION_FILE)
_SIGNS_OF_A_RUN = (*_POINTERS, "trainer_state.json", "zero_to_fp32.py", "random_states_*.pkl")
_LEFT_BEHIND = (*_POINTERS, RECORD_FILE, ".*")
_NOT_EXTRAS = (*_LEFT_BEHIND, "*_states.pt")
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)


def _matches(file: FileInfo | str, patterns: Iterable[str]) -> bool:
    name = locations.name(file if isinstance(file, str) else file.location)
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _copy(product: Product, source: Source, files: Iterable[FileInfo]) -> None:
    copies = [Output(locations.name(f.location), [source.reader.whole_file(f)]) for f in files]
    product.outputs += copies
    product.side_files += copies


def _refuse_broken(links: Iterable[str]) -> None:
    if broken := list(links):
        raise StorageError(
            f"the bundle needs {name_some(broken)}, but the link leads nowhere; "
            "restore its target, or remove the link"
        )


async def _run_listing(source: Source) -> Listing:
    if source.run_folder == source.folder.location:
        return Listing([], [], [])
    return await storage.list_folder(source.run_folder)


async def add_adapter_config(product: Product, source: Source) -> None:
    """Its `lora_alpha` is nowhere in the checkpoint, and a guess would scale the adapter wrong."""
    try:
        file = await storage.stat(locations.join(source.run_folder, _ADAPTER_CONFIG))
    except ShardmillError:  # outside the daemon's roots
        file = None
    _copy(product, source, [file] if file else [])
    if file is None:
        product.warnings.append(
            f"{source.run_folder} has no {_ADAPTER_CONFIG}, which peft needs beside the adapter; "
            "write the run's own with LoraConfig(...).save_pretrained(DST)"
        )


async def add_model_files(product: Product, source: Source) -> None:
    listing = await _run_listing(source)
    _refuse_broken(link for link in listing.broken if _matches(link, _MODEL_FILES))
    files = [file for file in listing.files if _matches(file, _MODEL_FILES)]
    _copy(product, source, files)
    if not product.result.get("adapter") and not any(_matches(f, ["config.json"]) for f in files):
        product.warnings.append(
            f"--bundle found no config.json in {source.run_folder}; from_pretrained needs one"
        )


def _tag(source: Source, beside: Sequence[FileInfo]) -> str:
    """Frameworks look for the name that they chose; the Trainer for `global_step*`."""
    folder: TagFolder = source.folder
    is_converted = folder.is_universal or folder.file(RECORD_FILE) is not None
    is_converted &= not any(_matches(file, [RECORD_FILE]) for file in beside)  # a bundle's is right
    step = source.checkpoint.step
    return f"global_step{step}" if is_converted and step is not None else folder.name


async def make_run_folder(product: Product, source: Source) -> None:
    """Move the output into a tag folder, with its pointer and the framework's files beside it."""
    files, _, broken = await _run_listing(source)
    _refuse_broken(link for link in source.folder.listing.broken if not _matches(link, [".*"]))
    tag = _tag(source, files)
    extras = [file for file in source.folder.listing.files if not _matches(file, _NOT_EXTRAS)]
    _copy(product, source, extras)
    for output in product.outputs:
        output.name = f"{tag}/{output.name}"
    product.markers = [f"{tag}/{marker}" for marker in product.markers]
    # Another tag folder may hold the steps of a run that was resumed from an earlier bundle.
    product.rivals = ["*/*_states.pt", *_POINTERS, *(f"{tag}/{name}" for name in product.rivals)]
    if any(_matches(file, _SIGNS_OF_A_RUN) for file in files):
        _refuse_broken(link for link in broken if not _matches(link, _LEFT_BEHIND))
        _copy(product, source, [file for file in files if not _matches(file, _LEFT_BEHIND)])
    iteration = source.checkpoint.metadata.get("iteration")
    if type(iteration) is int or any(_matches(file, [_ITERATION_FILE]) for file in files):
        number = iteration if type(iteration) is int else source.checkpoint.step
        product.add_marker(_ITERATION_FILE, str(number).encode())
    if product.pointer:
        product.add_marker(product.pointer, tag.encode(errors="surrogateescape"))
        product.pointer = None
    product.result["tag"] = tag
