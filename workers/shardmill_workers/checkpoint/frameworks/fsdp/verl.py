"""verl's FSDP checkpoints: a model, an optimizer and an extra file for each rank."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill_workers.checkpoint.containers.dcp import Path
from shardmill_workers.checkpoint.containers.folder import (
    Folder,
    blame_file,
)
from shardmill_workers.checkpoint.containers.state_dicts import (
    Leaves,
    flatten,
    read_state,
    twins_in,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.fsdp.file_names import VERL_FILE
from shardmill_workers.checkpoint.frameworks.fsdp.shards import (
    Mesh,
    describe_mesh,
    join_ranks,
    local_view,
)
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.requests import MOST_RANKS
from shardmill_workers.checkpoint.state import STEP
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import DamagedFileError, name_some
from shardmill_workers.formats.torch_pickle import as_view
from shardmill_workers.storage import FileInfo, locations

MODEL_FOLDER, CONFIG_FILE = "huggingface", "fsdp_config.json"
STEP_FOLDER = re.compile(r"global_step_(\d+)")


def file_name(kind: str, ranks: int, rank: int) -> str:
    return f"{kind}_world_size_{ranks}_rank_{rank}.pt"


@dataclass
class VerlRun:
    """The state's native part."""

    mesh: Mesh | None
    whole: set[str]
    """The names that every rank holds all of."""
    extras: list[FileInfo]
    """Each rank's scheduler and RNG states."""
    module_states: tuple[Any, ...]


@dataclass
class _Source(Source):
    @property
    def model_folder(self) -> str:
        return locations.join(self.folder.location, MODEL_FOLDER)


def _joined(
    files: Sequence[TorchFile], trees: Sequence[Any], path: Path
) -> Iterator[tuple[Path, Any]]:
    """As `flatten`, with each tensor's parts joined. What is no part is rank 0's."""
    if isinstance(trees[0], dict):
        for file, tree in zip(files, trees, strict=True):
            if tree.keys() != trees[0].keys():
                raise DamagedFileError(
                    f"{files[0].location} and {file.name} differ in their keys: they are not "
                    "from one save, or of a model that is cut otherwise than by FSDP"
                )
        for key in trees[0]:
            yield from _joined(files, [tree[key] for tree in trees], (*path, key))
    elif whole := join_ranks(files, trees):
        yield path, whole
    else:
        if path[-1] == STEP and len(steps := {repr(as_number(tree)) for tree in trees}) > 1:
            raise DamagedFileError(
                f"{files[0].location} and the other ranks' files disagree on the step "
                f"({name_some(sorted(steps))}): they are not from one save"
            )
        yield from flatten(files[0], trees[0], path)


def _has_flat_states(file: TorchFile, model: TorchFile) -> bool:
    """FSDP2's moments are `DTensor`s. FSDP1's are stretches of its flat parameters."""
    with blame_file(file.location):
        held = [value for own in file.tree.get("state", {}).values() for value in own.values()]
        is_plain = any((view := as_view(value)) and view.shape for value in held)
        is_sharded = not all(map(as_view, model.tree.values()))
        return is_plain and is_sharded and not any(map(describe_mesh, held))


async def _open(folder: Folder, reader: Reader, kind: str, ranks: int) -> list[TorchFile]:
    names = [file_name(kind, ranks, rank) for rank in range(ranks)]
    files = await reader.open_all(folder.require(names), scalars=True)
    for file in files if kind != "extra_state" else ():  # a reshard copies those as they are
        if VERL_FILE.fullmatch(f"{file.saved_as}.pt") and f"{file.saved_as}.pt" != file.name:
            raise DamagedFileError(
                f"{file.location} was saved as {file.saved_as}.pt; restore the right file"
            )
    return files


async def read(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
    matches = list(filter(None, map(VERL_FILE.fullmatch, folder.files)))
    if len(sizes := {int(match[2]) for match in matches}) > 1 or not 0 < max(sizes) <= MOST_RANKS:
        raise DamagedFileError(
            f"{folder.location} has files for {sorted(sizes)} ranks; keep only those of one save"
        )
    (ranks,), kinds = sizes, {match[1] for match in matches}
    models, optimizers = await _open(folder, reader, "model", ranks), list[TorchFile]()
    try:
        optimizers = await _open(folder, reader, "optim", ranks) if "optim" in kinds else []
    except DamagedFileError:
        if wanted.optimizer:
            raise
    if wanted.optimizer and "optim" not in kinds and CONFIG_FILE not in folder.files:
        folder.require([file_name("optim", ranks, 0), CONFIG_FILE])  # which comes last
    extras = (
        await _open(folder, reader, "extra_state", ranks)
        if wanted.optimizer and "extra_state" in kinds
        else []
    )
    is_flat = ranks > 1 and any(_has_flat_states(file, models[0]) for file in optimizers)
    leaves: Leaves = {}
    for key, files in (("model", models), ("optimizer", [] if is_flat else optimizers)):
        if files:
            with blame_file(f"{files[0].location}, or another rank's,"):
                leaves.update(_joined(files, [file.tree for file in files], (key,)))
    first = models[0].tree
    state = await read_state(leaves, folder.location, None, twins_in({"model": first}, local_view))
    if is_flat:
        state.no_optimizer = (
            f"{optimizers[0].location} holds FSDP1's flat moments, which do not say whose they "
            "are (verl's strategy fsdp2 saves them by parameter)"
        )
    mesh = next(filter(None, map(describe_mesh, first.values())), None)
    whole = {name for name, value in first.items() if as_view(value) and (mesh or ranks > 1)}
    state.native = VerlRun(
        mesh, whole, [file.info for file in extras], getattr(first, "states", ())
    )
    state.signature = [file.signature for file in (*models, *optimizers, *extras)]
    state.scheduler = extras[0].tree.get("lr_scheduler") if extras else None
    state.excludes_frozen = all("lora_" in name for name in first)
    home = locations.parent(folder.location)
    if match := STEP_FOLDER.fullmatch(locations.name(home)):
        state.step, home = int(match[1]), locations.parent(home)
    elif match := STEP_FOLDER.fullmatch(folder.name):
        state.step = int(match[1])
    held = [
        {
            "mp": 0,
            "dp": rank,
            "file": file.name,
            "bytes": sum(files[rank].info.size for files in (models, optimizers, extras) if files),
            "elements": sum(stored.count for stored in file.storages.values()),
            "padding": 0,
        }
        for rank, file in enumerate(models)
    ]
    return _Source(
        folder, state, home, [folder.name], {"layout": "verl", "dp": ranks, "ranks": held}
    )
