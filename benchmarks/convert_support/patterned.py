"""Stage-3 checkpoints of any size, written a rank at a time, whose values follow from a formula."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import data_folder

STATES = ("fp32", "exp_avg", "exp_avg_sq")
_BLOCK = 1 << 24


def _values(positions: torch.Tensor, state: str) -> torch.Tensor:
    """Finite, and different for neighbouring positions and states."""
    bits = positions.mul(3).add_(STATES.index(state)).remainder_(1_000_000_007)
    return bits.int().view(torch.float32)


def optimizer_file(tensors: dict[str, torch.Tensor], ranks: int) -> dict:
    state = {"step": 1, **{name: tensors[name] for name in STATES[1:]}}
    saved = {
        "zero_stage": 3,
        "partition_count": ranks,
        "optimizer_state_dict": {"state": {0: state}, "param_groups": [{"lr": 0.1, "params": [0]}]},
        "fp32_flat_groups": [tensors["fp32"]],
    }
    return {"optimizer_state_dict": saved, "ds_config": {"zero_optimization": {"stage": 3}}}


def _save_model_states(tag: Path, sizes: Sequence[int], ranks: int) -> None:
    shapes = {f"layer.{index}": torch.Size([size]) for index, size in enumerate(sizes)}
    tree = {
        "module": {name: torch.empty(0) for name in shapes},
        "param_shapes": [shapes],
        "frozen_param_shapes": {},
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "global_steps": 1,
        "ds_config": {"zero_optimization": {"stage": 3}},
        "ds_version": "0.20.3",
    }
    torch.save(tree, tag / "zero_pp_rank_0_mp_rank_00_model_states.pt")


def shard_path(tag: Path, rank: int) -> Path:
    return tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def patterned(sizes: Sequence[int], ranks: int) -> Path:
    """Every size must be a multiple of `ranks`."""
    tag = data_folder(f"patterned-{len(sizes)}-{sum(sizes)}-{ranks}")
    if not any(tag.glob("*model_states.pt")):
        pieces = torch.tensor(sizes) // ranks
        steps = pieces.repeat_interleave(pieces)
        before = (pieces.cumsum(0) - pieces).repeat_interleave(pieces)
        positions = before.mul_(ranks - 1).add_(torch.arange(len(steps)))
        for rank in range(ranks):
            tensors = {state: _values(positions, state) for state in STATES}
            torch.save(optimizer_file(tensors, ranks), shard_path(tag, rank))
            positions += steps
        _save_model_states(tag, sizes, ranks)
    return tag


def hollow(tag: Path, sizes: Sequence[int], ranks: int) -> Path:
    """Only the metadata: sparse files, whose tensors take no space."""
    tag.mkdir()
    share = sum(sizes) // ranks
    with torch.device("meta"), torch._subclasses.FakeTensorMode():
        tensors = {state: torch.empty(share, device="cpu") for state in STATES}
    for rank in range(ranks):
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(optimizer_file(tensors, ranks), shard_path(tag, rank))
    _save_model_states(tag, sizes, ranks)
    return tag


def are_shards_of(expected: Path, folder: Path, ranks: int) -> bool:
    for rank in range(ranks):
        ours, theirs = (
            torch.load(shard_path(tag, rank), weights_only=False)["optimizer_state_dict"]
            for tag in (folder, expected)
        )
        pairs = [(ours["fp32_flat_groups"][0], theirs["fp32_flat_groups"][0])]
        moments = [saved["optimizer_state_dict"]["state"][0] for saved in (ours, theirs)]
        pairs += [(moments[0][state], moments[1][state]) for state in STATES[1:]]
        if not all(torch.equal(*pair) for pair in pairs):
            return False
    return True


def is_universal_of(sizes: Sequence[int], folder: Path) -> bool:
    start = 0
    for index, size in enumerate(sizes):
        for state in STATES:
            path = folder / f"zero/layer.{index}/{state}.pt"
            if size > _BLOCK:
                found = torch.load(path, mmap=True, weights_only=True)["param"]
            else:  # torch.load is too slow for tens of thousands of files
                with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
                    data = bytearray(archive.read("archive/data/0"))
                found = torch.frombuffer(data, dtype=torch.float32)
            for first in range(0, size, _BLOCK):
                positions = torch.arange(start + first, start + min(first + _BLOCK, size))
                if not torch.equal(found[first : first + _BLOCK], _values(positions, state)):
                    return False
        start += size
    return True
