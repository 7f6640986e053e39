"""Sources that hold only weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from shardmill_workers.errors import NotReadyError, ShardmillError, UnsupportedError
from tests.support.checkpoints import assert_same_bits, convert, source
from tests.support.files import write_tree
from tests.support.models import assert_same_logits, llama, load, tensors_in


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_notepad_saved_is_published_as_transformers_reads_it(run, out, encoding):
    (model := llama()).save_pretrained(run)
    (run / "config.json").write_text((run / "config.json").read_text(), encoding)
    convert(run, out, format="hf")
    assert_same_logits(load(out), model)


@pytest.mark.parametrize("kind", ["deepspeed", "verl", "model", "file"])
def test_a_model_key_that_names_nothing_is_refused(run, out, kind):
    origin = source("gpt2-z3-dp2")
    if kind != "deepspeed":
        convert(
            origin,
            run,
            **{"format": "verl", "dp": 1} if kind == "verl" else {"format": "safetensors"},
        )
        origin = run / "model.safetensors" if kind == "file" else run
    with pytest.raises(ShardmillError, match="is one model, and not named 'critic'"):
        convert(origin, out, format="safetensors", model_key="critic")


def test_zero_warns_of_what_it_only_takes_for_frozen(tmp_path):
    model = torch.nn.Linear(3, 3)
    model.register_buffer("cluster_size", torch.rand(5))
    model.unused = torch.nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, file := tmp_path / "state.pt")
    for stage in (2, 3):
        result = convert(file, tmp_path / f"{stage}/out", format="zero", dp=2, stage=stage)
        assert ("cluster_size" in str(result["warnings"])) == (stage == 3)
        assert "lists unused.weight but has no state" in str(result["warnings"])


def test_bare_tensors_are_checked_as_stage_3_loads_them(out):
    with pytest.raises(UnsupportedError, match="first one's learning rate and decay under stage 3"):
        convert(source("z2-bf16-dp3-groups"), out, bare=True, allow_loader_faults=False)
