#!/usr/bin/env python3
"""Judge a conversion by its real consumer, against a case that has a truth.safetensors.

    judge.py hf         CASE FOLDER
    judge.py fsdp       CASE DCP_FOLDER   [--config FOLDER] [--dp 2] [--fsdp1]
    judge.py accelerate CASE CHECKPOINT_N [--config FOLDER] [--dp 2] [--fsdp1]
    judge.py verl       CASE ACTOR_FOLDER [--config FOLDER] [--dp 2]
    judge.py deepspeed  CASE TAG_FOLDER   [--config FOLDER] [--dp 2] [--stage 2] [--native]

`hf` has transformers load FOLDER. It must give the logits of the model that was saved, with no
weight missing or left over, and hold the names and shapes that `save_pretrained` writes.

The others build the Hugging Face model of --config (CASE/config), resume it from the checkpoint,
and train on. They must repeat the logits, and the losses that the original run went on to.

It prints one "RESULT {json}" line, whose "ok" says if all of that holds. A case that was trained
in bf16 needs --tolerance 0.1; its losses must still be within 0.01.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import make_fsdp
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoConfig, AutoModelForCausalLM

Step = Callable[[Tensor], None]
LOSS_LIMIT = 0.01  # the tolerance that bf16 logits need would let lost moments pass


def report(ok: bool, **found: Any) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("RESULT", json.dumps({"ok": ok, **found}), flush=True)


def shapes_in(folder: Path) -> dict[str, torch.Size]:
    files = folder.glob("*.safetensors")
    return {name: tensor.shape for file in files for name, tensor in load_file(file).items()}


def logit_error(model: nn.Module, truth: dict[str, Tensor]) -> float:
    logits = model(truth["input_ids"]).logits.detach()
    return float((logits[..., : truth["logits"].shape[-1]] - truth["logits"]).abs().max())


def judge_folder(o: argparse.Namespace) -> None:
    model, loading = AutoModelForCausalLM.from_pretrained(
        o.output, dtype=torch.float32, output_loading_info=True
    )
    complaints = sorted(str(key) for keys in loading.values() for key in keys)
    with tempfile.TemporaryDirectory() as again:
        model.save_pretrained(again)
        differing = sorted(
            {n for n, _ in shapes_in(Path(again)).items() ^ shapes_in(o.output).items()}
        )
    truth = load_file(o.case / "truth.safetensors")
    error = logit_error(model.eval(), truth)
    is_unpadded = model.config.vocab_size == truth["logits"].shape[-1]
    ok = error < o.tolerance and is_unpadded and not complaints and not differing
    report(ok, logits=error, unpadded=is_unpadded, loading=complaints[:5], names=differing[:5])


def load_dcp(o: argparse.Namespace, model: nn.Module, optimizer: Any) -> None:
    weights, states = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": states}, checkpoint_id=o.output)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=states)


def load_moments(o: argparse.Namespace, model: nn.Module, optimizer: Any) -> None:
    """For a source whose groups are not the new run's."""
    weights, states = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": {"state": states["state"]}}, checkpoint_id=o.output)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=states)


def load_accelerate(o: argparse.Namespace, model: nn.Module, optimizer: Any) -> None:
    plugin, who = make_fsdp.accelerate_arguments(is_fsdp1=o.fsdp1)
    accelerate.utils.load_fsdp_model(plugin, who, model, o.output)
    accelerate.utils.load_fsdp_optimizer(plugin, who, optimizer, model, o.output)


def load_verl(o: argparse.Namespace, model: nn.Module, optimizer: Any) -> None:
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    ranks.verl_manager()(model, optimizer, schedule).load_checkpoint(str(o.output))
    assert schedule.last_epoch == make_fsdp.STEPS, "the schedule starts anew"


LOADERS = {"fsdp": load_moments, "accelerate": load_accelerate, "verl": load_verl}


def resume_fsdp(o: argparse.Namespace, model: nn.Module, about: Any) -> tuple[nn.Module, Step]:
    plain = {"tp": 1, "writer": "dcp", "by_columns": False}
    model = make_fsdp.shard(model, argparse.Namespace(**vars(o), **plain))
    optimizer = make_fsdp.new_optimizer(model, about)
    (load_dcp if o.with_groups else LOADERS[o.verb])(o, model, optimizer)

    def step(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def resume_deepspeed(o: argparse.Namespace, model: nn.Module, about: Any) -> tuple[nn.Module, Step]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": o.stage},
        "checkpoint": {"load_universal": not o.native},
    }
    optimizer = make_fsdp.new_optimizer(model, about)
    if o.split_groups:
        (group,) = optimizer.param_groups
        vectors = [p for p in group["params"] if p.ndim == 1]
        group["params"] = [p for p in group["params"] if p.ndim > 1]
        optimizer.add_param_group({"params": vectors})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint(str(o.output.parent), o.output.name)
    if o.save:
        engine.save_checkpoint(str(o.save))

    def step(loss: Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return engine, step


def judge_resume(o: argparse.Namespace) -> None:
    truth = load_file(o.case / "truth.safetensors")
    with safe_open(o.case / "truth.safetensors", "pt") as file:
        about = json.loads(file.metadata()["about"])
    config = AutoConfig.from_pretrained(o.config or o.case / "config")
    torch.manual_seed(99)
    blank = make_fsdp.prepare(AutoModelForCausalLM.from_config(config, dtype=torch.float32), about)
    model, step = (resume_deepspeed if o.verb == "deepspeed" else resume_fsdp)(o, blank, about)
    with torch.no_grad():
        errors = {"logits": logit_error(model, truth), "losses": 0.0}
    for ids, expected in zip(truth["next_input_ids"], truth["next_losses"], strict=True):
        logits = model(ids[:, :-1]).logits[..., : truth["logits"].shape[-1]]
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        errors["losses"] = max(abs(loss.item() - float(expected)), errors["losses"])
        step(loss)
    report(
        errors["logits"] < o.tolerance and errors["losses"] < min(o.tolerance, LOSS_LIMIT), **errors
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("verb", choices=("hf", "deepspeed", *LOADERS))
    parser.add_argument("case", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--tolerance", type=float, default=1e-4)
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--fsdp1", action="store_true")
    parser.add_argument("--native", action="store_true", help="DeepSpeed's ordinary loader")
    parser.add_argument("--split-groups", action="store_true", help="deepspeed: one more group")
    parser.add_argument("--save", type=Path, help="deepspeed: save what was loaded here")
    parser.add_argument("--with-groups", action="store_true", help="fsdp: load the settings too")
    o = parser.parse_args()
    if o.verb == "hf":
        judge_folder(o)
        return
    if o.verb == "verl":
        ranks.verl_manager()
    ranks.on_ranks(o.dp * o.replicas, judge_resume, o)


if __name__ == "__main__":
    main()
