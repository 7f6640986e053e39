"""A conversion of a conversion, and `verify` across several."""

import shutil
from functools import partial

import pytest
import torch

from shardmill_workers.errors import UnsupportedError, VerificationError
from tests.support.checkpoints import DATA, convert, load, rewrite, source, verify
from tests.support.frameworks import load_dcp
from tests.support.models import llama

TITAN = DATA / "frameworks/titan-llama-dp2"
MEGATRON = DATA / "frameworks/megatron-0.13-llama-dp2-tp2/checkpoint"
PLAIN = source("z2-plain-dp3")
RECORD, OPTIMIZER = "shardmill.json", "zero/optimizer_state.pt"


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


def test_the_first_releases_dcp_settles_no_order(tmp_path):
    old = DATA / "version-1/dcp"
    assert verify(old, through(old, tmp_path, ["universal"]))["ok"]
    with pytest.raises(UnsupportedError, match="does not settle"):
        through(old, tmp_path / "zero", ["zero"])


def test_a_known_order_stays_known(tmp_path):
    def order(folder):
        file = next(folder.rglob("mp_rank_00_model_states.pt"))
        return [list(group) for group in torch.load(file, weights_only=False)["param_shapes"]]

    assert list(load_dcp(through(PLAIN, tmp_path / "dcp", ["dcp"]))) == ["model", "optimizer"]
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
    (model := through(MEGATRON, tmp_path, ["hf"])).joinpath(RECORD).unlink()
    assert verify(MEGATRON, model)["ok"]
    data = bytearray((file := model / "model.safetensors").read_bytes())
    data[-3] ^= 1
    file.write_bytes(data)
    with pytest.raises(VerificationError) as raised:
        verify(MEGATRON, model)
    assert len(raised.value.result["different"]) == 1


@pytest.mark.parametrize("case", ["gpt2-z3-dp2", "z2-plain-dp3"])
def test_a_bare_checkpoint_fits_only_stage_3(tmp_path, case):
    bare = through(source(case), tmp_path, ["universal"], bare=True)
    for stage in (None, 3, 2):
        result = convert(bare, tmp_path / "out/tag", if_needed=True, stage=stage)
        assert result["converted"] == (stage == 2)


def test_dcp_keeps_the_counts_that_no_optimizer_has(tmp_path):
    def counts(folder):
        saved = load(next(folder.rglob("mp_rank_00_model_states.pt")))
        return saved["global_steps"], saved["global_samples"]

    assert counts(through(source("z2-sgd"), tmp_path, ["dcp", "zero"])) == counts(source("z2-sgd"))


@pytest.mark.parametrize("last", ["dcp", "universal", "hf"])
def test_torchtitans_names_can_be_translated_later(tmp_path, last):
    model = {"model": str(TITAN / "config")}
    direct = through(TITAN / "checkpoint", tmp_path / "direct", [last], **model)
    own_names = through(TITAN / "checkpoint", tmp_path / "own", ["universal"])
    (later := through(own_names, tmp_path / "later", [last], **model)).joinpath(RECORD).unlink()
    assert verify(direct, later)["ok"]


def test_megatron_needs_the_peak_of_deepspeeds_schedule(tmp_path):
    config = {"model": str(through(MEGATRON, tmp_path / "hf", ["hf"]))}
    for file in through(MEGATRON, tmp_path, ["universal"]).glob("*model_states.pt"):
        rewrite(file, lambda tree: tree.update(lr_scheduler={"last_batch_iteration": 2}))
    rewrite(
        tmp_path / "0/tag" / OPTIMIZER,
        lambda tree: [group.pop("max_lr", None) for group in tree["param_groups"]],
    )
    with pytest.raises(UnsupportedError, match="give the peak rate with --lr"):
        convert(tmp_path / "0/tag", tmp_path / "out", format="megatron", **config)
    result = convert(tmp_path / "0/tag", tmp_path / "out", format="megatron", lr=0.5, **config)
    assert "the source's schedule" in result["left_out"]


@pytest.mark.parametrize(
    "kind", [torch.optim.RAdam, torch.optim.NAdam, partial(torch.optim.AdamW, maximize=True)]
)
def test_megatron_refuses_another_update_with_adams_moments(tmp_path, kind):
    (model := llama()).save_pretrained(tmp_path / "model")
    optimizer = kind(model.named_parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, file := tmp_path / "state.pt")
    with pytest.raises(UnsupportedError, match="resumes only Adam"):
        convert(file, tmp_path / "out", format="megatron", model=str(tmp_path / "model"))


def test_megatron_refuses_an_adam_that_does_not_say_how_it_decayed(tmp_path):
    (model := llama()).save_pretrained(tmp_path / "model")
    optimizer = torch.optim.Adam(model.named_parameters(), weight_decay=0.1)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    del saved["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    torch.save(saved, file := tmp_path / "state.pt")
    with pytest.raises(UnsupportedError, match="whether it used Adam or AdamW"):
        convert(file, tmp_path / "out", format="megatron", model=str(tmp_path / "model"))


def test_verl_is_told_how_to_load_weights_alone(tmp_path):
    weights = through(source("gpt2-z3-dp2"), tmp_path, ["safetensors"])
    assert "load_contents" in str(
        convert(weights, tmp_path / "out", format="verl", dp=1)["warnings"]
    )


CPU_ADAM = {"bias_correction": True, "amsgrad": False}
OLD_TORCH = {"amsgrad": False, "maximize": False}


@pytest.mark.parametrize(
    ("settings", "optimizer", "is_decoupled"),
    [
        (CPU_ADAM, {}, True),
        (CPU_ADAM, {"type": "Adam", "params": {"adam_w_mode": False}}, False),
        (CPU_ADAM, {"type": "AdamW", "params": {"adam_w_mode": False}}, True),
        (OLD_TORCH, {"type": "Adam", "params": {"torch_adam": True}}, True),
        (OLD_TORCH, {}, False),
        (OLD_TORCH | {"decoupled_weight_decay": False}, {}, False),
    ],
)
def test_dcp_says_how_deepspeeds_adam_decayed(tmp_path, settings, optimizer, is_decoupled):
    def set_groups(tree):
        for group in tree["param_groups"]:
            kept = {key: group[key] for key in ("lr", "betas", "eps", "params")}
            group.clear()
            group.update(kept | settings, weight_decay=0.1)

    rewrite((run := through(PLAIN, tmp_path, ["universal"])) / OPTIMIZER, set_groups)
    for file in run.glob("*model_states.pt"):
        rewrite(file, lambda tree: tree["ds_config"].update(optimizer=optimizer))
    for formats in (["dcp"], ["dcp", "universal", "dcp"]):
        saved = load_dcp(through(run, tmp_path / str(len(formats)), formats))["optimizer"]
        assert saved["param_groups"][0]["decoupled_weight_decay"] is is_decoupled
    # DeepSpeed copies each saved setting into the new run's optimizer.
    assert load(tmp_path / "3/1/tag" / OPTIMIZER)["param_groups"][0].get(
        "decoupled_weight_decay", 1
    )
