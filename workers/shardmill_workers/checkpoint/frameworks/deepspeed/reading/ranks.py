"""Opens the files of every rank, and checks that they belong to one save."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import first_difference
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import (
    TagFolder,
    model_file_name,
    optimizer_file_name,
)
from shardmill_workers.checkpoint.requests import MOST_RANKS
from shardmill_workers.errors import DamagedFileError, UnsupportedError, name_some
from shardmill_workers.formats.inert import Instance
from shardmill_workers.storage import FileInfo, locations

MIXED = "they are not from one save; keep only the files of one"
_RANKS_IN_NAME = re.compile(r"zero_pp_rank_([0-9]{1,9})_?mp_rank_([0-9]{1,9})_")


def rank_count(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MOST_RANKS:
        raise ValueError(f"a number of ranks is not between 1 and {MOST_RANKS:,}")
    return value


def require_agreement(
    files: Sequence[TorchFile], what: str, read: Callable[[TorchFile], Any]
) -> Any:
    """Return the value that every file must hold."""
    values = []
    for file in files:
        with blame_file(file.location):
            values.append(read(file))
            difference = first_difference(values[0], values[-1], what)
        if difference:
            raise DamagedFileError(
                f"{files[0].location} and {file.name} disagree on {difference}: {MIXED}"
            )
    return values[0]


def saved_state(file: TorchFile) -> dict[str, Any]:
    state: dict[str, Any] = file.tree["optimizer_state_dict"]
    return state


def saved_stage(file: TorchFile) -> int | None:
    """None for `BF16_Optimizer`, which does not record one."""
    stage = saved_state(file).get("zero_stage")
    stage = stage.arguments[0] if isinstance(stage, Instance) else stage
    if stage not in (None, 1, 2, 3):
        raise ValueError("its ZeRO stage is unknown")
    return None if stage is None else int(stage)


def _partitions(file: TorchFile) -> int:
    count = saved_state(file)["partition_count"]
    return rank_count(max(count) if isinstance(count, list) else count)


def _loss_scale(file: TorchFile) -> Any:
    scaler = saved_state(file).get("loss_scaler")
    return scaler.attributes.get("cur_scale") if isinstance(scaler, Instance) else None


async def with_true_ranks(folder: TagFolder) -> TagFolder:
    """DeepSpeed 0.17.0 to 0.19.5 name files by Ulysses' rank, with no model parallelism."""
    if folder.parts:
        raise UnsupportedError(
            f"{folder.location} holds {name_some(folder.parts, 3)}, the pieces that DeepSpeed's "
            "fast writer cuts a file into, which is not supported; save without `writer` in the "
            "checkpoint section of the config"
        )
    for ranks in (folder.optimizer_files, folder.stage3_model_files):
        if len({dp for _, dp in ranks}) != len(ranks):
            return folder
    first = folder.model_files.get(0) or folder.stage3_model_files.get((0, 0))
    if first and any(mp for mp, _ in (*folder.optimizer_files, *folder.stage3_model_files)):
        with blame_file(first.location):
            if (await Reader().open(first)).tree.get("mp_world_size") == 1:
                return folder.with_sequence_ranks()
    return folder


async def open_model_states(folder: TagFolder, reader: Reader, *, stage3: bool) -> list[TorchFile]:
    """One for each model-parallel rank: in stage 3, those of data-parallel rank 0."""
    present = folder.model_files
    if stage3:
        present = {mp: file for (mp, dp), file in folder.stage3_model_files.items() if dp == 0}
    highest = max([0, *present, *(mp for mp, _ in folder.optimizer_files)])

    def require(count: int) -> list[FileInfo]:
        if missing := [mp for mp in range(rank_count(count)) if mp not in present]:
            names = [model_file_name(mp, 0 if stage3 else None) for mp in missing]
            raise MissingFilesError(folder.location, names)
        return [present[mp] for mp in range(count)]

    # Under stage 0 they hold the optimizer, and so its steps.
    files = await reader.open_all(require(highest + 1), scalars=not folder.optimizer_files)
    count = require_agreement(files, "mp_world_size", lambda file: file.tree.get("mp_world_size"))
    if count is not None and len(require(count)) != len(files):
        raise DamagedFileError(
            f"{files[0].location} is of {count} model-parallel ranks, "
            f"but {files[-1].name} is there too: {MIXED}"
        )
    for key in ("global_steps", "dp_world_size"):
        require_agreement(files, key, lambda file: file.tree.get(key))  # noqa: B023
    return files


def require_own_name(file: TorchFile) -> None:
    saved, own = map(_RANKS_IN_NAME.search, (f"{file.saved_as}.pt", file.name))
    if saved and own and list(map(int, saved.groups())) != list(map(int, own.groups())):
        raise DamagedFileError(
            f"{file.location} was saved as {file.saved_as}.pt, so it holds another rank's "
            "state; restore the right file"
        )


async def open_optimizer_files(
    folder: TagFolder, reader: Reader
) -> dict[tuple[int, int], TorchFile]:
    if folder.rivals:
        raise DamagedFileError(
            f"{folder.location} has two optimizer files for one rank "
            f"({name_some(folder.rivals)}): {MIXED}"
        )
    ranks = sorted(folder.optimizer_files)
    files = await reader.open_all([folder.optimizer_files[rank] for rank in ranks], scalars=True)
    for file in files:
        require_own_name(file)
    if files:
        require_agreement(files, "zero_stage", saved_stage)
        require_agreement(files, "partition_count", _partitions)
        require_agreement(files, "the loss scale", _loss_scale)
        require_agreement(files, "ds_version", lambda file: file.tree.get("ds_version"))
        require_agreement(files, "ds_config", lambda file: file.tree.get("ds_config"))
    return dict(zip(ranks, files, strict=True))


def by_rank(
    folder: TagFolder, files: dict[tuple[int, int], TorchFile], model_ranks: int
) -> list[list[TorchFile]]:
    """Order the optimizer files by model-parallel and then data-parallel rank."""
    dp = _partitions(next(iter(files.values())))
    rank_count(dp * model_ranks)
    ranks = [(mp, rank) for mp in range(model_ranks) for rank in range(dp)]
    missing = [
        f"{optimizer_file_name(rank, mp + rank % folder.sp, folder.is_bf16)} (rank {rank} of {dp})"
        for mp, rank in ranks
        if (mp, rank) not in files
    ]
    if missing:
        raise MissingFilesError(folder.location, missing)
    if extra := sorted(files.keys() - ranks):
        names = (locations.name(files[rank].location) for rank in extra)
        raise DamagedFileError(
            f"{folder.location} was saved by {dp} ranks, but has {name_some(names)} too: {MIXED}"
        )
    return [[files[mp, rank] for rank in range(dp)] for mp in range(model_ranks)]
