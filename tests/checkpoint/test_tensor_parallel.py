"""Megatron-DeepSpeed's patterns, on checkpoints cut the way its layers cut their weights."""

import json
import math
import re
from argparse import Namespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill_workers.checkpoint.frameworks.deepspeed.affine_maps import affine
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.transfer.content import Constant, Notes, value_of
from tests.support.checkpoints import (
    assert_same_bits,
    convert,
    inspect,
    load,
    read_universal,
    verify,
)
from tests.support.synthetic import random_state, write_zero

TP, VOCABULARY = 2, 13
EMBEDDING = "tied_modules.embed.word_embeddings.weight"
SHAPES = {
    EMBEDDING: (16, 6),
    "3.input_layernorm.weight": (6,),
    "3.self_attention.query_key_value.weight": (16, 6),
    "3.self_attention.dense.weight": (6, 8),
    "4.mlp.dense_h_to_4h.weight": (12, 6),
    "4.mlp.router.weight": (10, 6),
    "4.mlp.averaged": (6,),
}
STAGES = [[name for name in SHAPES if not name.startswith(other)] for other in ("4", "3")]
INFO = {
    "universal_checkpoint_version": 0.2,
    "original_vocab_size": VOCABULARY,
    "vocabulary_parameter_patterns": [r"tied_modules.embed.word_embeddings.weight"],
    "tp_replicated_parameter_patterns": [r"\d+.input_layernorm.weight"],
    "parameter_to_average_patterns": [r"\d+.mlp.averaged"],
    "parameter_with_row_parallelism_patterns": [r"\d+.self_attention.dense.weight"],
    "parameter_with_2_sub_params_cat_dim_0": [r"\d+.mlp.dense_h_to_4h.weight"],
    "parameter_with_sub_params": [
        {"patterns": [r".*query_key_value"], "shape": ((8, 4, 4), -1), "partition_dim": 0}
    ],
}


def slice_of(name, tensor, rank):
    if "layernorm" in name:
        return tensor
    if "averaged" in name:
        return tensor + rank
    if "query_key_value" in name or "h_to_4h" in name:
        parts = tensor.split([8, 4, 4] if "query" in name else 6)
        return torch.cat([part.chunk(TP)[rank] for part in parts])
    return tensor.chunk(TP, dim=int("dense.weight" in name))[rank]


def write_megatron(folder, info=INFO, change=lambda state, mp: None):
    """Return what the merged tensors must be."""
    whole = random_state(SHAPES)
    extras = {"args": Namespace(hidden_size=6), "iteration": 7, "module": None}
    extras |= {"universal_checkpoint_info": info} if info else {}
    for mp in range(2 * TP):
        state = {key: slice_of(key[0], tensor, mp % TP).clone() for key, tensor in whole.items()}
        change(state, mp)
        write_zero(folder, state, [STAGES[mp // TP]], 3, 1, mp=(mp, 2 * TP), **extras)
    for (name, state), tensor in whole.items():
        if name == EMBEDDING:
            whole[name, state] = tensor[:VOCABULARY]
        elif "averaged" in name:
            whole[name, state] = (tensor + (tensor + 1)) / 2
    return whole


def test_every_kind_of_slice_joins_across_a_pipeline(tmp_path):
    expected = write_megatron(tmp_path / "run/global_step7")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("9")
    result = convert(tmp_path / "run", tmp_path / "out", bundle=True)
    tag = tmp_path / "out/global_step7"
    assert_same_bits(read_universal(tag), expected)
    assert not any("differ" in warning for warning in result["warnings"])
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "7"
    assert (tmp_path / "out/latest_universal").read_text() == "global_step7"
    assert load(tag / "mp_rank_03_model_states.pt")["args"] == Namespace(hidden_size=6)
    assert load(tag / f"zero/{EMBEDDING}/fp32.pt")["vocab_tensor"] is True
    assert load(tag / "zero/3.self_attention.dense.weight/exp_avg.pt")["cat_dim"] == 1
    assert load(tag / "zero/4.mlp.dense_h_to_4h.weight/fp32.pt")["param_n_sub_params"] == 2
    assert verify(tmp_path / "run", tmp_path / "out")["ok"]


def test_replicas_that_differ_are_named(tmp_path):
    def drift(state, mp):
        state["3.input_layernorm.weight", "exp_avg"][5] += mp == 1
        state[EMBEDDING, "fp32"][0, 0] += mp == 3

    expected = write_megatron(tmp_path / "tag", change=drift)
    patterns, file = {"parameter_to_average_patterns": ["4.mlp.averaged"]}, tmp_path / "p.json"
    for name in ("3.input_layernorm.weight", EMBEDDING):
        file.write_text(json.dumps(patterns))
        with pytest.raises(ShardmillError, match=f"of {name} should be equal") as raised:
            convert(tmp_path / "tag", tmp_path / "out", tp_patterns=str(file))
        assert not (tmp_path / "out").exists()
        for key, advised in json.loads(
            re.search(re.escape(name) + ".*?({.*})", str(raised.value))[1]
        ).items():
            patterns.setdefault(key, []).extend(advised)
    file.write_text(json.dumps(patterns))
    convert(tmp_path / "tag", tmp_path / "out", tp_patterns=str(file))
    norm = expected["3.input_layernorm.weight", "exp_avg"]
    norm[5] = (norm[5] + (norm[5] + 1)) / 2
    assert_same_bits(read_universal(tmp_path / "out"), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_without_patterns_the_user_supplies_them(encoding, tmp_path):
    expected = write_megatron(tmp_path / "tag", info=None)
    with pytest.raises(ShardmillError, match="--tp-patterns"):
        convert(tmp_path / "tag", tmp_path / "out")
    assert inspect(tmp_path / "tag")["outputs"]["universal"] is None
    patterns = tmp_path / "patterns.json"
    patterns.write_text(json.dumps(INFO, indent=1), encoding, newline="\r\n")
    convert(tmp_path / "tag", tmp_path / "out", tp_patterns=str(patterns))
    assert_same_bits(read_universal(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"tp_replicated_parameter_patterns": ["layernrom"]}', "no name matches.*layernrom"),
        ('{"tp_replicated_parameter_patterns": ["("]}', "no regular expression"),
        ('{"tp_replicated_parameter_patterns": "3.*"}', "not a list"),
        ('{"replicated": []}', "'replicated' is none of the keys"),
        ('{"parameter_with_row_parallelism_patterns": [".*norm"]}', "3.input_layernorm.weight"),
        ("{\n,", "line 2"),
    ],
)
def test_wrong_patterns_are_refused(text, message, tmp_path):
    write_megatron(tmp_path / "tag", info=None)
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ShardmillError, match=message):
        convert(tmp_path / "tag", tmp_path / "out", tp_patterns=str(tmp_path / "p.json"))


@pytest.mark.parametrize("drift", [0, 1e-4])
def test_a_replica_that_no_pattern_names_is_not_joined_on_a_guess(drift, tmp_path):
    info, name = INFO | {"tp_replicated_parameter_patterns": []}, "3.input_layernorm.weight"
    write_megatron(tmp_path / "tag", info, lambda state, mp: state[name, "fp32"].add_(drift * mp))
    with pytest.raises(ShardmillError, match=f"{name} join.*tp_replicated_parameter_patterns"):
        convert(tmp_path / "tag", tmp_path / "out")
    (tmp_path / "p.json").write_text('{"parameter_with_column_parallelism_patterns": [".*norm"]}')
    convert(tmp_path / "tag", tmp_path / "out", tp_patterns=str(tmp_path / "p.json"))
    assert read_universal(tmp_path / "out")[name, "fp32"].shape == (12,)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 4), st.data())
def test_any_affine_map_is_undone(shape, ranks, data):
    """Each index along one dimension goes to any ranks, in any order."""
    whole = torch.arange(math.prod(shape), dtype=torch.float32).view(shape)
    dim = data.draw(st.integers(0, len(shape) - 1))
    holders = [data.draw(st.sets(st.integers(0, ranks - 1), min_size=1)) for _ in range(shape[dim])]
    saved, slices = {"logical_shape": shape, "ranks": {}}, []
    for rank in range(ranks):
        held = data.draw(st.permutations([i for i, h in enumerate(holders) if rank in h]))
        own = whole.index_select(dim, torch.tensor(held, dtype=torch.long)).contiguous()
        views = [(whole.narrow(dim, i, 1), own.narrow(dim, at, 1)) for at, i in enumerate(held)]
        pieces = [
            {
                "shape": tuple(there.shape),
                "source": (there.storage_offset(), there.stride()),
                "dest": (here.storage_offset(), here.stride()),
            }
            for there, here in views
        ]
        saved["ranks"][rank] = {"shard_shape": tuple(own.shape), "pieces": pieces}
        slices.append(Tensor(FLOAT32, tuple(own.shape), Constant(own.numpy().tobytes())))
    content = affine(saved, [s.shape for s in slices], ("", ""))(slices).content
    notes, start = Notes(), data.draw(st.integers(0, content.size - 1))
    found = b"".join(value_of(part, notes) for part in content.parts(start, content.size))
    assert (found, notes) == (whole.numpy().tobytes()[start:], {})
