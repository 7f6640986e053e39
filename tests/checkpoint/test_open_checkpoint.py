"""`shardmill.open_checkpoint`, against what the live engines held."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import shardmill
from shardmill_workers.storage.scope import storage_scope
from tests.support import frameworks
from tests.support.checkpoints import (
    CASES,
    DATA,
    assert_same_bits,
    convert,
    source,
    truth_metadata,
    widened,
)
from tests.support.files import upload
from tests.support.synthetic import STATES, STEP, random_state, write_zero

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WIDE = {"first": (300, 500), "second": (301, 7), "third": (500, 300)}


def read_all(checkpoint):
    tensors = {(n, "fp32"): checkpoint[n] for n in checkpoint if n not in checkpoint.aliases}
    for name, states in checkpoint.optimizer.items():
        tensors |= {(name, state): states[state] for state in states if state != "step"}
    return tensors


def assert_true(found, folder):
    expected = frameworks.true_tensors(folder)
    assert_same_bits(*({k: widened(t) for k, t in side.items()} for side in (found, expected)))


def flip_a_bit(folder, tensor):
    wanted = tensor.flatten()[:8].numpy().tobytes()
    (path,) = (p for p in folder.iterdir() if wanted in p.read_bytes())
    data = bytearray(path.read_bytes())
    data[data.index(wanted)] ^= 1
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("case", CASES)
def test_every_deepspeed_case(case):
    checkpoint = shardmill.open_checkpoint(source(case))
    assert_true(read_all(checkpoint), DATA / case)
    for alias, stored in truth_metadata(case)["aliases"].items():
        assert torch.equal(checkpoint[alias], checkpoint[stored])


@pytest.mark.parametrize("name", [n for n, case in frameworks.CASES.items() if case.is_thorough])
def test_every_framework_in_a_bucket(name, live, s3_url):
    case = frameworks.CASES[name]
    folder = case.folder(live)
    checkpoint = shardmill.open_checkpoint(upload(folder / "checkpoint", f"{s3_url}/run"))
    assert checkpoint.framework == case.framework
    found = read_all(checkpoint) | {(n, "fp32"): checkpoint[n] for n in case.tied}
    expected = frameworks.true_tensors(folder).items()
    assert_same_bits(found, {k: t for k, t in expected if case.has_optimizer or k[1] == "fp32"})


@pytest.mark.parametrize(("stage", "dp"), [(2, 3), (3, 3), (3, 40)])
def test_only_the_wanted_bytes_are_read(stage, dp, tmp_path):
    state = random_state(WIDE | {"large": (2000, 400)})
    write_zero(tmp_path, state, [[*WIDE, "large"]], dp, stage)
    checkpoint = shardmill.open_checkpoint(tmp_path, strict_crc=False)
    states = checkpoint.optimizer["second"]
    with storage_scope(None) as traffic:
        assert "second" in checkpoint and "fourth" not in checkpoint
        assert (checkpoint.shape("second"), states.dtype("exp_avg")) == ((301, 7), torch.float32)
        assert (checkpoint.step, states["step"].item(), len(checkpoint)) == (STEP, STEP, 4)
        assert checkpoint.param_groups == [{"lr": 0.1, "params": [*WIDE, "large"]}]
        assert checkpoint == checkpoint and "4 tensors" in repr(checkpoint)
        assert not traffic["bytes_read"]
        assert torch.equal(states["exp_avg"], state["second", "exp_avg"])
    assert traffic["bytes_read"] == pytest.approx(state["second", "exp_avg"].nbytes, rel=0.02)
    with ThreadPoolExecutor(4) as threads:
        found = dict(zip(checkpoint, threads.map(checkpoint.get, checkpoint), strict=True))
    assert_same_bits(found, {name: t for (name, own), t in state.items() if own == STATES[0]})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_shared_crc_is_checked_by_the_read_that_completes_it(stage, tmp_path):
    state = random_state(WIDE)
    write_zero(tmp_path, state, [list(WIDE)], 2, stage)
    damaged = flip_a_bit(tmp_path, state["first", "fp32"][1])
    with pytest.raises(shardmill.DamagedFileError, match=damaged.name):
        shardmill.open_checkpoint(tmp_path)["second"]
    checkpoint = shardmill.open_checkpoint(tmp_path, strict_crc=False)
    for read in (lambda: dict(checkpoint), lambda: checkpoint["first"]):
        with pytest.raises(shardmill.DamagedFileError, match=damaged.name):
            read()
    assert torch.equal(checkpoint.optimizer["first"]["exp_avg"], state["first", "exp_avg"])


@pytest.mark.parametrize("container", ["torch", "dcp"])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_tensors_own_crc_is_always_checked(container, is_turned, tmp_path):
    stored = {"a": torch.randn(700, 900), "b": torch.randn(700, 900)}
    weights = {name: tensor.T if is_turned else tensor for name, tensor in stored.items()}
    if container == "dcp":
        dcp.save({"model": weights}, checkpoint_id=tmp_path, no_dist=True)
    else:
        torch.save(weights, tmp_path / "pytorch_model.bin")
    damaged = flip_a_bit(tmp_path, stored["a"][300])
    checkpoint = shardmill.open_checkpoint(tmp_path)
    assert torch.equal(checkpoint["b"], weights["b"])
    with pytest.raises(shardmill.DamagedFileError, match=damaged.name):
        checkpoint["a"]


def test_replicas_that_differ_are_an_error(tmp_path):
    state = random_state({"norm": (6,), "other_norm": (6,)})
    info = {"universal_checkpoint_info": {"tp_replicated_parameter_patterns": [".*norm"]}}
    for rank in range(2):
        state["norm", "fp32"][5] += rank
        write_zero(tmp_path, state, [["norm", "other_norm"]], 2, mp=(rank, 2), **info)
    checkpoint = shardmill.open_checkpoint(tmp_path)
    assert torch.equal(checkpoint["other_norm"], state["other_norm", "fp32"])
    with pytest.raises(shardmill.UnsupportedError, match=r"\bnorm\b"):
        checkpoint["norm"]


def test_slices_that_nothing_joins_are_refused(tmp_path):
    for rank in range(2):
        write_zero(tmp_path, random_state({"w": (6,)}, rank), [["w"]], 2, mp=(rank, 2))
    with pytest.raises(shardmill.UnsupportedError, match="tensor-parallel slices"):
        shardmill.open_checkpoint(tmp_path)


def test_16_bit_weights_do_not_silently_stand_in_for_lost_masters(tmp_path):
    state = random_state({"w": (6, 2)})
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    for file in write_zero(tmp_path, state, [["w"]], 2, ds_config=config).glob("*optim_states.pt"):
        file.unlink()
    with pytest.raises(shardmill.NotReadyError, match="without_masters"):
        shardmill.open_checkpoint(tmp_path)
    checkpoint = shardmill.open_checkpoint(tmp_path, without_masters=True)
    assert_same_bits(checkpoint, {"w": state["w", "fp32"].bfloat16()})
    with pytest.raises(shardmill.NotReadyError, match="optim_states"):
        checkpoint.optimizer["w"]


def test_one_of_two_engines_must_be_chosen(tmp_path):
    states = {n: random_state({"w": (6,)}, len(n)) for n in ("pytorch_model", "pytorch_model_1")}
    for name, state in states.items():
        write_zero(tmp_path / name, state, [["w"]], 2)
    (tmp_path / "latest").write_text("pytorch_model_1")
    with pytest.raises(shardmill.ShardmillError, match="pytorch_model, pytorch_model_1"):
        shardmill.open_checkpoint(tmp_path)
    chosen = shardmill.open_checkpoint(tmp_path, tag="pytorch_model")
    assert torch.equal(chosen["w"], states["pytorch_model"]["w", "fp32"])


def test_one_of_megatrons_stacked_layers_is_read_alone(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=3, **sizes))
    model.save_pretrained(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "run", format="megatron")
    checkpoint = shardmill.open_checkpoint(tmp_path / "run")
    with storage_scope(None) as traffic:
        weight = checkpoint["decoder.layers.1.mlp.linear_fc2.weight"]
    assert torch.equal(weight, model.model.layers[1].mlp.down_proj.weight)
    assert traffic["bytes_read"] < 1.1 * weight.nbytes


def test_types_and_odd_shapes_stay(tmp_path):
    weights = {
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "mask": torch.tensor([True, False]),
        "half": torch.randn(3, 5).bfloat16(),
        "quantized": torch.randn(4, 4).to(torch.float8_e4m3fn),
    }
    save_file(weights, tmp_path / "model.safetensors")
    with torch.device("meta"), shardmill.open_checkpoint(tmp_path) as checkpoint:
        checkpoint["half"].zero_()
        found = dict(checkpoint)
    assert_same_bits(found, weights)
    assert not checkpoint.optimizer
    with pytest.raises(KeyError, match="absent"):
        checkpoint["absent"]


def test_a_checkpoint_that_is_saved_again_is_not_mixed_in(tmp_path):
    write_zero(tmp_path / "tag", random_state(WIDE), [list(WIDE)], 2)
    checkpoint = shardmill.open_checkpoint(tmp_path / "tag")
    shutil.rmtree(tmp_path / "tag")
    write_zero(tmp_path / "tag", random_state(WIDE, seed=1), [list(WIDE)], 2)
    for read in (lambda: checkpoint["first"], lambda: checkpoint.optimizer["first"]["exp_avg"]):
        with pytest.raises(shardmill.StorageError, match="changed"):
            read()
