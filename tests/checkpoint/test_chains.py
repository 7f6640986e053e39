"""A conversion of a conversion, and `verify` across several."""

import shutil

import pytest
import torch

from shardmill_workers.errors import UnsupportedError, VerificationError
from tests.support.checkpoints import DATA, convert, rewrite, source, verify
from tests.support.frameworks import load_dcp

TITAN = DATA / "frameworks/titan-llama-dp2"
MEGATRON = DATA / "frameworks/megatron-0.13-llama-dp2-tp2/checkpoint"
PLAIN = source("z2-plain-dp3")


def through(origin, folder, formats, **options):
    """`options` are for the first conversion."""
    for number, format in enumerate(formats):
        ranks = {"dp": 1} if format in ("zero", "verl") else {}
        convert(origin, origin := folder / str(number) / "tag", format=format, **ranks, **options)
        options = {}
    return origin


@pytest.mark.parametrize("last", ["zero", "verl"])
@pytest.mark.parametrize("hops", ["universal", "dcp", "universal dcp", "dcp universal universal"])
def test_an_unknown_order_stays_unknown(tmp_path, hops, last):
    """These formats are loaded by position, so a made-up order would scramble the model."""
    origin = through(TITAN / "checkpoint", tmp_path, hops.split(), model=str(TITAN / "config"))
    with pytest.raises(UnsupportedError, match="does not settle"):
        through(origin, tmp_path / "last", [last])


def test_a_known_order_stays_known(tmp_path):
    def order(folder):
        file = next(folder.rglob("mp_rank_00_model_states.pt"))
        return [list(group) for group in torch.load(file, weights_only=False)["param_shapes"]]

    assert "shardmill" not in load_dcp(through(PLAIN, tmp_path / "dcp", ["dcp"]))
    assert order(through(PLAIN, tmp_path, ["universal", "dcp", "universal", "zero"])) == order(
        PLAIN
    )


@pytest.mark.parametrize("format", ["zero", "verl"])
def test_an_optimizer_in_another_order_than_the_model_settles_none(tmp_path, format):
    """As under FSDP1, whose first flat parameter holds both the embedding and the head."""
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(3)))
    named = list(model.named_parameters())
    optimizer = torch.optim.AdamW([named[at] for at in (0, 2, 1)])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, file := tmp_path / "state.pt")
    with pytest.raises(UnsupportedError, match="does not settle"):
        through(file, tmp_path, [format])


def test_verl_refuses_a_deepspeed_run_whose_optimizer_has_another_order(tmp_path):
    def reverse(tree):
        tree["module"] = dict(reversed(tree["module"].items()))

    through(copy := shutil.copytree(source("gpt2-z3-dp2"), tmp_path / "run"), tmp_path, ["verl"])
    for file in copy.rglob("*model_states.pt"):
        rewrite(file, reverse)
    with pytest.raises(UnsupportedError, match="does not settle"):
        through(copy, tmp_path / "reversed", ["verl"])


def test_verify_follows_a_run_folders_pointer_to_the_record(tmp_path):
    assert verify(MEGATRON, through(MEGATRON, tmp_path, ["universal"]).parent)["ok"]


def test_verify_spans_several_conversions(tmp_path):
    assert verify(PLAIN, through(PLAIN, tmp_path / "zero", ["dcp", "zero"]))["ok"]
    model = through(TITAN / "checkpoint", tmp_path, ["hf", "hf"], model=str(TITAN / "config"))
    assert verify(TITAN / "checkpoint", model)["ok"]


def test_verify_translates_for_a_model_that_has_no_record(tmp_path):
    (model := through(MEGATRON, tmp_path, ["hf"])).joinpath("shardmill.json").unlink()
    assert verify(MEGATRON, model)["ok"]
    data = bytearray((file := model / "model.safetensors").read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)
    with pytest.raises(VerificationError) as raised:
        verify(MEGATRON, model)
    assert len(raised.value.result["different"]) == 1


def test_a_universal_checkpoint_fits_only_its_own_stage(tmp_path):
    bare = through(source("gpt2-z3-dp2"), tmp_path, ["universal"], bare=True)
    for stage in (None, 3, 2):
        result = convert(bare, tmp_path / "out/tag", if_needed=True, stage=stage)
        assert result["converted"] == (stage == 2)


def test_verl_is_told_how_to_load_weights_alone(tmp_path):
    weights = through(source("gpt2-z3-dp2"), tmp_path, ["safetensors"])
    assert "load_contents" in str(
        convert(weights, tmp_path / "out", format="verl", dp=1)["warnings"]
    )
