#!/usr/bin/env python3
"""Make real FSDP checkpoints on CPU, as each framework saves them.

    make_fsdp.py OUT --writer trainer --model llama --dp 3

It trains a tiny model for three steps on gloo ranks, and writes OUT/checkpoint, OUT/config (which
most of these checkpoints lack) and OUT/truth.safetensors. That holds "<name>/<state>" for each
whole weight ("fp32") and optimizer state, under the live model's names; the "logits" of
"input_ids"; and the "next_losses" of training on "next_input_ids".

    dcp           torch's own recipe: get_state_dict, under {"app": {"model", "optim"}}
    trainer       Accelerate's save_fsdp_model and save_fsdp_optimizer, which the Trainer calls
    trainer-full  the same, with FULL_STATE_DICT
    hf-shards     HuggingFaceStorageWriter, one safetensors file for each rank
    verl          verl's FSDPCheckpointManager (needs verl 0.9.1)
    titan         torchtitan's Llama 3, state wrappers and optimizer (needs torchtitan 0.2.2)

Needs torch, safetensors, transformers and accelerate.
"""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import accelerate
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS, BATCH, LENGTH, VOCABULARY = 3, 2, 12, 50
ADAM = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-6, "weight_decay": 0.0}
SHAPE = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32,
    "initializer_range": 0.2, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}  # fmt: skip
MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12,
        "norm_topk_prob": True,
    },
}  # fmt: skip


def in_megatron(config: Any) -> dict[str, str]:
    """What Megatron needs to build the same model."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    flags = {
        "num-layers": config.num_hidden_layers, "hidden-size": config.hidden_size,
        "ffn-hidden-size": config.intermediate_size, "kv-channels": head,
        "num-attention-heads": config.num_attention_heads,
        "num-query-groups": config.num_key_value_heads,
        "num-experts": getattr(config, "num_local_experts", None),
        "moe-ffn-hidden-size": getattr(config, "moe_intermediate_size", None),
    }  # fmt: skip
    name = config.model_type.replace("_", "-") + "-tied" * config.tie_word_embeddings
    return {"model": name, "shape_flags": " ".join(f"--{k} {v}" for k, v in flags.items() if v)}


def batch_of(step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)


def logits_of(model: nn.Module, ids: Tensor) -> Tensor:
    output = model(ids)
    return getattr(output, "logits", output).float()


def train(model: nn.Module, optimizer: Any, first: int) -> Tensor:
    losses = []
    for ids in map(batch_of, range(first, first + STEPS)):
        logits = logits_of(model, ids[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def titan_model() -> nn.Module:
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs
    from torchtitan.models.llama3.model.args import RoPEScalingArgs

    unscaled = RoPEScalingArgs(scaling_factor=1.0)
    model = Transformer(
        TransformerModelArgs(
            dim=16, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=VOCABULARY, multiple_of=24,
            rope_theta=500, max_seq_len=32, rope_scaling_args=unscaled,
        )
    )  # fmt: skip
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.dim() == 1), std=0.2)
    return model


def shard(model: nn.Module, o: argparse.Namespace) -> nn.Module:
    if o.fsdp1:
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    mesh = init_device_mesh("cpu", (o.replicas, o.dp, o.tp), mesh_dim_names=("ddp", "fsdp", "tp"))
    data = mesh["ddp", "fsdp"] if o.replicas > 1 else mesh["fsdp"]
    place = (lambda parameter: Shard(parameter.dim() - 1)) if o.by_columns else None
    for layer in model.layers.values() if o.writer == "titan" else model.model.layers:
        if o.tp > 1:
            plan: dict[str, Any] = {f"mlp.{n}_proj": ColwiseParallel() for n in ("gate", "up")}
            parallelize_module(layer, mesh["tp"], {**plan, "mlp.down_proj": RowwiseParallel()})
        fully_shard(layer, mesh=data, shard_placement_fn=place)
    return fully_shard(model, mesh=data, shard_placement_fn=place)


def accelerate_arguments(*, is_full: bool = False, is_fsdp1: bool = False) -> tuple[Any, Any]:
    """A plugin, and a stand-in for the `Accelerator`, which chooses FSDP only with a GPU."""
    accelerate.PartialState(cpu=True)
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=1 if is_fsdp1 else 2,
        state_dict_type="FULL_STATE_DICT" if is_full else "SHARDED_STATE_DICT",
        sync_module_states=False,
    )
    rank, count = dist.get_rank(), dist.get_world_size()
    return plugin, SimpleNamespace(
        process_index=rank, num_processes=count, wait_for_everyone=dist.barrier
    )


def write(o: argparse.Namespace, model: nn.Module, optimizer: Any) -> None:
    run = Path("checkpoint")
    if o.writer == "dcp":
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        writer = dcp.FileSystemWriter(run, thread_count=o.threads)
        dcp.save({"app": state}, storage_writer=writer, use_collectives=not o.own_metadata)
    elif o.writer == "hf-shards":
        writer = dcp.HuggingFaceStorageWriter(str(run), save_distributed=True)
        dcp.save(model.state_dict(), storage_writer=writer)
    elif o.writer.startswith("trainer"):
        plugin, who = accelerate_arguments(is_full=o.writer == "trainer-full", is_fsdp1=o.fsdp1)
        folder = run / f"checkpoint-{STEPS}"
        accelerate.utils.save_fsdp_model(plugin, who, model, folder)
        accelerate.utils.save_fsdp_optimizer(plugin, who, optimizer, model, folder)
        if dist.get_rank() == 0:
            transformers.TrainerState(global_step=STEPS).save_to_json(folder / "trainer_state.json")
    elif o.writer == "verl":
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
        schedule.last_epoch = STEPS
        manager = ranks.verl_manager()(model, optimizer, schedule)
        manager.save_checkpoint(str(run / f"global_step_{STEPS}/actor"), global_step=STEPS)
        if dist.get_rank() == 0:  # as verl's trainer does
            torch.save({"batches": STEPS}, run / f"global_step_{STEPS}/data.pt")
            (run / "latest_checkpointed_iteration.txt").write_text(str(STEPS))
    else:
        from torchtitan.components.checkpoint import ModelWrapper

        counts = {"step": STEPS, "ntokens_seen": STEPS * BATCH * LENGTH}
        state = {**ModelWrapper(model).state_dict(), "optimizer": optimizer, "train_state": counts}
        dcp.save(state, checkpoint_id=run / f"step-{STEPS}")


def new_optimizer(model: nn.Module, about: dict[str, Any]) -> Any:
    """With several groups, the parameters are dealt out in turn, and each has its own rate."""
    trained, count = [p for p in model.parameters() if p.requires_grad], about.get("groups", 1)
    settings = {**about["adam"], "betas": tuple(about["adam"]["betas"]), "foreach": False}
    groups = [{"params": trained[i::count], "lr": settings["lr"] / (i + 1)} for i in range(count)]
    if about.get("optimizer") == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, foreach=False)
    return torch.optim.AdamW(groups, **settings)


def prepare(model: nn.Module, about: dict[str, Any]) -> nn.Module:
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not re.search(about.get("freeze") or "^$", name)
    if about.get("buffers"):
        model.model.register_buffer("running_mean", torch.rand(5))
        model.model.register_buffer("calls", torch.randint(99, ()))
    return model


def make(o: argparse.Namespace) -> None:
    about = {key: getattr(o, key) for key in ("groups", "optimizer", "freeze", "buffers")}
    about |= {"adam": ADAM, "step": STEPS}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(o.model, **{**SHAPE, **MODELS[o.model], **o.shape})
    if o.writer == "titan":
        model, config.intermediate_size = titan_model(), 48
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start out all alike, which hides a swap
                parameter.data += 0.2 * torch.randn(parameter.shape)
    model = shard(prepare(model, about), o)
    if o.writer == "titan":
        from torchtitan.components.optimizer import OptimizersContainer

        settings = {**ADAM, "betas": tuple(ADAM["betas"]), "foreach": False}
        optimizer = OptimizersContainer([model], torch.optim.AdamW, settings)
        inner = optimizer.optimizers[0]
    else:
        optimizer = inner = new_optimizer(model, about)
    train(model, optimizer, 0)
    write(o, model, optimizer)

    weights, states = get_state_dict(model, inner, options=StateDictOptions(full_state_dict=True))
    truth = {f"{name}/fp32": tensor.clone() for name, tensor in weights.items()}
    for name, own in states["state"].items():
        truth |= {f"{name}/{state}": own[state].clone() for state in own if state != "step"}
    truth["input_ids"] = batch_of(-1)[:, :-1].contiguous()
    truth["logits"] = logits_of(model, truth["input_ids"]).detach()
    truth["next_input_ids"] = torch.stack([batch_of(STEPS + step) for step in range(STEPS)])
    truth["next_losses"] = train(model, optimizer, STEPS)
    if dist.get_rank() == 0:
        config.save_pretrained("config")
        save_file(truth, "truth.safetensors", {"about": json.dumps(about | in_megatron(config))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("out", type=Path)
    writers = ("dcp", "trainer", "trainer-full", "hf-shards", "verl", "titan")
    parser.add_argument("--writer", choices=writers, default="dcp")
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--shape", type=json.loads, default={}, help="config fields, as JSON")
    for size in ("dp", "tp", "replicas", "threads", "groups"):
        parser.add_argument(f"--{size}", type=int, default=1)
    parser.add_argument("--optimizer", choices=("adamw", "sgd"), default="adamw")
    parser.add_argument("--freeze", metavar="REGEX", help="freeze the parameters that match")
    parser.add_argument("--buffers", action="store_true", help="add a float and an int64 buffer")
    parser.add_argument("--fsdp1", action="store_true")
    parser.add_argument("--by-columns", action="store_true", help="shard the last axis")
    parser.add_argument("--own-metadata", action="store_true", help="one .metadata for each rank")
    o = parser.parse_args()
    o.out.mkdir(parents=True, exist_ok=True)
    os.chdir(o.out)
    if o.writer == "verl":
        ranks.verl_manager()
    ranks.on_ranks(o.replicas * o.dp * o.tp, make, o)


if __name__ == "__main__":
    main()
