"""Sources that hold only weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardmill_workers.errors import NotReadyError, UnsupportedError
from tests.support.checkpoints import assert_same_bits, convert
from tests.support.files import write_tree
from tests.support.models import tensors_in


@pytest.mark.parametrize("norm", ["input_layernorm", "LayerNorm", "h.0.ln_1"])
def test_the_last_ranks_missing_shard_shows_in_the_norms(norm, run, out):
    weights = {f"{norm}.weight": torch.rand(6), "dense.weight": torch.rand(9, 6)}
    run.mkdir()
    for rank in range(3):
        own = {name: tensor.chunk(3)[rank] for name, tensor in weights.items()}
        places = {n: {"saved_offsets": [rank * len(t), 0][: t.ndim]} for n, t in own.items()}
        file = run / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(own, file, {"DCP_SHARDING_INFO": json.dumps(places)})
    convert(run, out, format="safetensors")
    assert_same_bits(tensors_in(out), weights)
    file.unlink()
    with pytest.raises(NotReadyError, match="lacks shard-00003"):
        convert(run, out, format="safetensors", overwrite=True)


def test_numbered_torch_files_are_read_by_their_index(run, out):
    weights = {"a.weight": torch.rand(3, 2), "b.weight": torch.rand(4, 2)}
    homes = {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate(weights, 1)}
    write_tree(run, {"pytorch_model.bin.index.json": json.dumps({"weight_map": homes}).encode()})
    for name, home in homes.items():
        torch.save({name: weights[name]}, run / home)
    convert(run, out, format="safetensors")
    assert_same_bits(tensors_in(out), weights)
    (run / home).unlink()
    with pytest.raises(NotReadyError, match=f"lacks {home}"):
        convert(run, out, format="safetensors", overwrite=True)


def test_zero_needs_the_optimizers_order(tmp_path, out):
    torch.save({"a.weight": torch.rand(3, 2)}, file := tmp_path / "weights.pt")
    with pytest.raises(UnsupportedError, match=r"needs the order.*--format universal"):
        convert(file, out, format="zero", dp=2)
