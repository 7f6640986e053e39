"""Stage 3's frozen weights: every rank's model states hold a piece of each, as its own entry."""

import math
from dataclasses import replace

from shardmill_workers.checkpoint.containers.folder import MissingFilesError, blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import untrained
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import (
    require_agreement,
    require_own_name,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder, model_file_name
from shardmill_workers.checkpoint.frameworks.deepspeed.zero_partitions import piece_size
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.torch_pickle import as_shape, as_view
from shardmill_workers.storage import FileInfo
from shardmill_workers.transfer.entries import HeldInPieces, Holder

_FILES_AT_ONCE = 16
"""Each has thousands of entries, which are objects while it is being opened."""
_FRAGMENTS = "frozen_param_fragments"
Places = tuple[tuple[int, int], ...]


def _places(file: TorchFile, pieces: dict[str, tuple[DType, int]]) -> Places:
    """`pieces` has each one's type and length in bytes."""
    places = []
    with blame_file(file.location):
        for name, piece in pieces.items():
            view = as_view(file.tree[_FRAGMENTS][name])
            if not (view and (view.dtype, view.nbytes) == piece and view.is_contiguous):
                raise ValueError(f"its part of the frozen {name} does not fit that shape")
            index = file.index_of(view.storage) if view.nbytes else 0
            places.append((index, view.offset * view.dtype.size))
    return tuple(places)


async def read_frozen(
    folder: TagFolder, reader: Reader, model_states: TorchFile, mp: int, dp: int
) -> tuple[list[Parameter], list[TorchFile]]:
    """Also return the other ranks' model states, which only they need, without their trees."""
    saved_shapes = model_states.tree.get("frozen_param_shapes")
    if not saved_shapes:
        return [], []
    if missing := [rank for rank in range(1, dp) if (mp, rank) not in folder.stage3_model_files]:
        names = [
            f"{model_file_name(mp + rank % folder.sp, rank)} (with its part of the frozen weights)"
            for rank in missing
        ]
        raise MissingFilesError(folder.location, names)
    shapes, pieces = {name: as_shape(shape) for name, shape in saved_shapes.items()}, {}
    with blame_file(model_states.location):
        for name, shape in shapes.items():
            dtype = model_states.required_tensor(model_states.tree[_FRAGMENTS][name]).dtype
            pieces[name] = dtype, piece_size(math.prod(shape), dp) * dtype.size

    alike: dict[Places, Places] = {}

    def holder(file: TorchFile) -> Holder:
        require_agreement(
            [model_states, file], "global_steps", lambda f: f.tree.get("global_steps")
        )
        require_own_name(file)
        places = _places(file, pieces)
        return Holder(file.entries, alike.setdefault(places, places))

    async def open_other(item: tuple[FileInfo, int]) -> tuple[Holder, TorchFile]:
        # Its tree goes at once, since client state can make every rank's a different one.
        file = await reader.open(item[0], first=item[1], shares_tree=True)
        return holder(file), replace(file, tree=None, storages={})

    infos = (folder.stage3_model_files[mp, rank] for rank in range(1, dp))
    numbered = [(info, reader.reserve(info)) for info in infos]
    holders = [holder(model_states)]
    others = await map_bounded(open_other, numbered, _FILES_AT_ONCE)
    holders += (own for own, _ in others)
    parameters = []
    for number, (name, shape) in enumerate(shapes.items()):
        dtype, piece = pieces[name]
        content = HeldInPieces(holders, number, piece, math.prod(shape) * dtype.size)
        parameters.append(untrained(name, Tensor(dtype, shape, content), "frozen"))
    return parameters, [file for _, file in others]
