"""`--format megatron`: a `torch_dist` that loads at any parallel size, under either optimizer."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from shardmill_workers.checkpoint.architectures.megatron_arguments import flag_of, model_flags
from shardmill_workers.checkpoint.architectures.megatron_names import (
    EXPERTS,
    has_latent_attention,
    spellings,
    stacked_axes,
)
from shardmill_workers.checkpoint.containers.dcp_writer import DcpWriter
from shardmill_workers.checkpoint.containers.folder import ITERATION_FILE
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.containers.torch_writer import torch_file
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.frameworks.megatron.assembly import SCHEDULE
from shardmill_workers.checkpoint.frameworks.megatron.dist import (
    COMMON_KEY,
    own_name,
)
from shardmill_workers.checkpoint.frameworks.megatron.entering import as_megatron
from shardmill_workers.checkpoint.frameworks.megatron.file_names import (
    BACKEND_FILE,
    COMMON_FILE,
    MODEL_FOLDER,
)
from shardmill_workers.checkpoint.frameworks.megatron.run_settings import RunSettings
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.inert import Instance, new_object
from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output

_LAYOUT = "fully_reshardable"
_BACKEND = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_WITHOUT_FLAGS = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "old_context_len": 8192,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}
"""RoPE's settings that only Megatron-Bridge and NeMo can change."""
_NOTHING: Any = [None]


def _extra_states(parameter: Parameter, names: list[str]) -> Iterator[str]:
    """The loader wants an object for every linear, and under Transformer Engine for more."""
    counts = parameter.shape[: stacked_axes(parameter.name)] or (1,)
    modules = [name.removesuffix(".weight") for name in names if name.endswith(".weight")]
    modules += [m.replace("linear_proj", "core_attention") for m in modules if "linear_proj" in m]
    for module, index in product(modules, product(*map(range, counts))):
        shard = "_".join(".".join(map(str, numbers)) for numbers in (index, counts))
        yield f"{module}._extra_state/shard_{shard}"


async def _add_tensors(writer: DcpWriter, state: TrainingState, run: RunSettings) -> None:
    is_latent = has_latent_attention(parameter.name for parameter in state.parameters)
    extra: dict[str, Any] = {}
    held = {parameter.name for parameter in state.parameters}
    for parameter in state.parameters:
        key = parameter.name
        names = [key, *(name for name in spellings(key, is_latent) if name not in held)]
        is_trained = len(parameter.states) > 1
        for kind, tensor in parameter.states.items():
            # The loader rounds the master weights to the model's, so those are stored once.
            masters = ("optimizer.state.param.", "optimizer.state.fp32_param.") * is_trained
            prefixes = ("", *masters) if kind == WEIGHT else (f"optimizer.state.{kind}.",)
            first, *others = (prefix + name for prefix in prefixes for name in names)
            writer.add((first,), tensor.widened() if is_trained else tensor, stacked_axes(key))
            for other in others:
                writer.share((other,), first)
        extra |= dict.fromkeys(_extra_states(parameter, names), _NOTHING)
    if run.dcp:  # they hold FP8's scales
        keys = [k for k, i in run.dcp.items.items() if "._extra_state/" in k and i.dtype is None]
        extra |= {own_name(key): value for key, value in (await run.dcp.load(keys)).items()}
    stored: dict[int, str] = {}
    for key, value in extra.items():
        if (first := stored.setdefault(id(value), key)) == key:
            writer.add((key,), value)
        else:
            writer.share((key,), first)


def _with_rates(run: RunSettings, request: ConvertRequest, step: Any) -> list[dict[str, Any]]:
    """The loader finds a group by its rates, so these must be the new run's."""
    rates = {"max_lr": request.lr, "min_lr": request.min_lr}
    given = {key: rate for key, rate in rates.items() if rate is not None}
    usual = run.saved.get("lr", run.groups[0].get("max_lr"))
    groups = []
    for group in run.groups:
        is_usual = group.get("max_lr") == usual and not group.get("is_decoupled_lr")
        groups.append({**group, **(given if is_usual else {}), STEP: step})
    return sorted(groups, key=lambda group: group.get("max_lr") != given.get("max_lr", usual))


def _optimizer(
    groups: list[dict[str, Any]], run: RunSettings, state: TrainingState, are_experts_apart: bool
) -> dict[Any, Any]:
    """The plain optimizer takes no group that it has no parameters for."""
    has_biases = any(EXPERTS in p.name and p.name.endswith("bias") for p in state.parameters)
    usual = [group for group in groups if group.get("max_lr") == groups[0].get("max_lr")]
    of_experts = [group for group in usual if has_biases or group.get("wd_mult", 1)]

    def of(is_expert: bool) -> dict[str, Any]:
        chosen = of_experts if is_expert else groups
        own = {"param_groups": [group | {"is_expert_parallel": is_expert} for group in chosen]}
        # The plain optimizer looks at the top, and the distributed one below.
        scaler = {"grad_scaler": run.scaler} if run.scaler else {}
        return own | scaler | {"optimizer": own.copy(), "param_state_sharding_type": _LAYOUT}

    return {0: of(False), 1: of(True)} if are_experts_apart else of(False)


def _training(
    run: RunSettings, request: ConvertRequest, state: TrainingState, are_experts_apart: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the common state has of the optimizer, and the arguments that go with that."""
    groups = _with_rates(run, request, as_number(state.optimizer_step))
    first, samples = groups[0], run.saved.get("consumed_train_samples") or 0
    if not first.get("max_lr"):
        raise UnsupportedError("the source has no learning rate; give the new run's with --lr")
    rates = {"max_lr": first["max_lr"], "min_lr": first.get("min_lr", 0.0)}
    constant = {"lr_warmup_steps": 0, "lr_decay_steps": max(samples, 1), "num_steps": samples}
    schedule = run.common.get("opt_param_scheduler") or constant | {"lr_decay_style": "constant"}
    optimizer = _optimizer(groups, run, state, are_experts_apart)
    common = {"optimizer": optimizer, "opt_param_scheduler": schedule | rates}
    settings = {"lr": rates["max_lr"], "min_lr": rates["min_lr"]}
    if "betas" in first:
        betas = dict(zip(("adam_beta1", "adam_beta2"), first["betas"], strict=True))
        settings |= betas | {"adam_eps": first["eps"]}
    decay = run.saved.get("weight_decay", max(g.get("weight_decay", 0.0) for g in groups))
    return common, settings | {"weight_decay": decay}


def _expert_sizes(run: RunSettings, request: ConvertRequest) -> dict[str, Any]:
    """The arguments, if any, with which the experts get an optimizer of their own."""
    ep, experts = request.ep or run.size("expert_model"), run.arguments["num_experts"]
    if (experts or 1) % ep and run.arguments["num_layers"]:
        raise UnsupportedError(f"--ep {ep} does not divide the model's {experts or 1} expert(s)")
    if ep > 1:
        return {"expert_model_parallel_size": ep}
    sizes = {"tensor_model": run.size("tensor_model"), "expert_tensor": run.expert_tensor_size}
    is_apart = experts and request.ep is None and len(set(sizes.values())) > 1
    return {f"{kind}_parallel_size": size for kind, size in sizes.items() if is_apart}


def _namespace(run: RunSettings, changes: dict[str, Any]) -> Instance:
    saved = run.common.get("args")
    own = saved.attributes if isinstance(saved, Instance) else _loadable(run.arguments)
    return new_object("argparse", "Namespace", **own | changes)


def _loadable(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the nested settings of a YAML file, and with what the loader compares."""
    own = {key: value for key, value in arguments.items() if not isinstance(value, dict)}
    return own | {
        "consumed_train_samples": own.get("consumed_train_samples") or 0,
        "make_vocab_size_divisible_by": own.get("make_vocab_size_divisible_by", 128),
        "tokenizer_type": "GPT2BPETokenizer",  # compared only in a run with --vocab-file
        "layernorm_epsilon": arguments["norm_epsilon"],
        "add_position_embedding": True,
        "data_parallel_random_init": False,
    }


def _common_state(
    run: RunSettings, request: ConvertRequest, state: TrainingState
) -> tuple[dict[str, Any], dict[str, Any]]:
    """And the arguments that the new run needs beside the model's."""
    flops = "num_floating_point_operations_so_far"
    common: dict[str, Any] = {
        "checkpoint_version": 3.0,
        "iteration": state.step or 0,
        flops: run.common.get(flops, 0),
        "content_metadata": {
            "singleton_local_shards": False,
            **run.common.get("content_metadata", {}),
            "distrib_optim_sharding_type": _LAYOUT,
            "chained_optim_avoid_prefix": True,
        },
    }
    settings = _expert_sizes(run, request)
    if state.groups:
        training, rates = _training(run, request, state, bool(settings))
        common, settings = common | training, settings | rates
    changes = {"no_save_rng": True, "no_save_optim": not state.groups, "ckpt_format": "torch_dist"}
    common["args"] = _namespace(run, {"expert_model_parallel_size": 1, **settings, **changes})
    settings |= {kind: True for kind in ("bf16", "fp16") if run.saved.get(kind)}
    keeps_schedule = "opt_param_scheduler" in run.common and request.lr is request.min_lr is None
    if state.groups and not keeps_schedule:
        settings["override_opt_param_scheduler"] = True
    return common, settings


def _without_flags(run: RunSettings) -> list[str]:
    return [key for key, usual in _WITHOUT_FLAGS.items() if run.saved.get(key, usual) != usual]


def _warnings(run: RunSettings, state: TrainingState) -> Iterator[str]:
    if state.groups and run.saved.get("consumed_train_samples") is None:
        yield (
            "the source does not say how many samples it consumed, so Megatron's schedule "
            "starts anew and it skips step x batch samples; that needs --train-iters"
        )
    if odd := _without_flags(run):
        yield f"no flags build a model with this {name_some(odd)}; keep the run's own config"


async def write_megatron(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    state, run, warnings = source.state, source.state.native, list[str]()
    if not isinstance(run, RunSettings):
        state, run = as_megatron(state, request.lr is not None, warnings)
    if any(".mtp_model_layer." in parameter.name for parameter in state.parameters):
        raise UnsupportedError(
            "torch_dist has other names for this format's layers of multi-token prediction; "
            "load it in Megatron and save it with --ckpt-format torch_dist"
        )
    common, settings = _common_state(run, request, state)
    await _add_tensors(writer := DcpWriter(), state, run)
    writer.add((COMMON_KEY,), [common])
    files = writer.finish(with_paths=False)
    files.outputs.append(Output(COMMON_FILE, torch_file(common)))
    files.outputs.append(Output(BACKEND_FILE, [Constant(json.dumps(_BACKEND).encode())]))
    model_files = source.model_files.contents(reader) if source.model_files else {}
    for name, content in model_files.items():
        files.add_side_file(f"{MODEL_FOLDER}/{name}", content)
    is_release = not state.groups and not state.step
    files.move_into("release" if is_release else f"iter_{state.step or 0:07}")
    files.add_marker(ITERATION_FILE, b"release" if is_release else b"%d" % (state.step or 0))
    # A run that has trained on in this folder would be set back to this step.
    files.rivals += ["latest_train_state.pt", "iter_*/*"]

    settings |= {"finetune": True} if is_release else {}
    settings |= {"ckpt_format": "torch_dist", "load": request.destination}
    is_expressible = run.arguments["num_layers"] and not _without_flags(run)
    flags = model_flags(run.arguments) if is_expressible else []
    flags += [word for key, value in settings.items() for word in flag_of(key, value)]
    files.advice, files.warnings = {"megatron_flags": flags}, [*warnings, *_warnings(run, state)]
    is_latent = has_latent_attention(parameter.name for parameter in state.parameters)
    state = state.renamed({p.name: spellings(p.name, is_latent)[0] for p in state.parameters})
    files.holds = replace(state, left_out=[item for item in state.left_out if item != SCHEDULE])
    return files
