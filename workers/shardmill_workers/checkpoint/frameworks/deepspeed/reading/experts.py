"""Mixtures of experts: DeepSpeed's MoE layer, and AutoEP.

A rank names its experts from 0. The MoE layer has a parameter for each expert; AutoEP stacks a
rank's experts in one.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.containers.folder import MissingFilesError
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Group
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import StateDict
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import rank_count
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.state import Parameter
from shardmill_workers.checkpoint.tensor import Tensor, stack
from shardmill_workers.errors import UnsupportedError

EXPERT_NAME = re.compile(r"(.*\.deepspeed_experts\.)(\d+)(\..*)", re.DOTALL)
AUTOEP_KEY = "ds_autoep_layers"


def autoep_layers(metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By the prefix of their experts' names."""
    layers = metadata.get(AUTOEP_KEY) or metadata.get("autoep_layers") or ()
    return {layer["expert_key_prefix"]: layer for layer in layers}


def without_expert_number(name: str) -> str:
    return EXPERT_NAME.sub(r"\g<1>0\3", name)


def require_expert_files(folder: TagFolder, mp: int, metadata: Mapping[str, Any]) -> None:
    counts = metadata.get("num_experts")
    if not isinstance(counts, list):
        return
    missing = [
        f"layer_{layer}_expert_{expert}_mp_rank_{mp:02d}_model_states.pt"
        for layer, count in enumerate(counts)
        for expert in range(rank_count(count))
        if (mp, layer, expert) not in folder.expert_files
    ]
    if missing:
        raise MissingFilesError(folder.location, missing)


def add_expert_files(
    state_dict: StateDict, files: Iterable[TorchFile], metadata: Mapping[str, Any]
) -> None:
    """Add the experts under the names that the merged model gives them."""
    saved, layers = StateDict(), autoep_layers(metadata)
    for file in files:
        saved.add(file, file.tree)
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in saved.tensors.items():
        stacked, _, number = name.rpartition(".")
        if stacked.rpartition(".")[0] in layers:
            stacks.setdefault(stacked, {})[int(number)] = tensor
        else:
            state_dict.tensors[name] = tensor
    for name, experts in stacks.items():
        state_dict.tensors[name] = stack([experts[number] for number in range(len(experts))])


def is_expert_name(name: str, layers: Mapping[str, Any]) -> bool:
    return bool(EXPERT_NAME.fullmatch(name)) or name.rpartition(".")[0] in layers


def _join_autoep(variants: Sequence[Parameter], layer: Mapping[str, Any]) -> Parameter:
    count, local = rank_count(layer["num_experts"]), variants[0].shape[0]
    places = [divmod(expert, local) for expert in range(count)]
    if placement := layer.get("expert_placement"):
        held = {
            expert: (entry["rank"], position)
            for entry in placement["ranks"]
            for position, expert in enumerate(entry["experts"])
        }
        places = [held[expert] for expert in range(count)]
    if local * len(variants) != count:
        raise ValueError(f"the ranks' shares of {variants[0].name} are not its {count} experts")
    states = {
        state: stack([variants[rank].states[state].select(0, at) for rank, at in places])
        for state in variants[0].states
    }
    hints = {"cat_dim": 0, "is_expert_param": True, "ep_num_experts": count}
    return replace(variants[0], states=states, hints=hints)


def _experts_by_layer(names: Iterable[str]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for match in filter(None, map(EXPERT_NAME.fullmatch, names)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    return counts


def join_experts(
    groups: Sequence[Group], metadata: Mapping[str, Any], model_names: Iterable[str]
) -> list[Parameter]:
    """All the trained parameters of one model-parallel rank, with experts under global names."""
    layers, in_model = autoep_layers(metadata), _experts_by_layer(model_names)
    on_a_rank = _experts_by_layer(p.name for group in groups for p in group.parameters)
    joined = []
    for group in groups:
        for variants in zip(*group.variants, strict=True):
            name, ranks = variants[0].name, len(variants)
            if layer := layers.get(name.rpartition(".")[0]):
                joined.append(_join_autoep(variants, layer))
            elif ranks == 1:
                joined.append(variants[0])
            elif match := EXPERT_NAME.fullmatch(name):
                local = max(in_model.get(match[1], 0) // ranks, on_a_rank[match[1]])
                joined += [
                    replace(variant, name=f"{match[1]}{rank * local + int(match[2])}{match[3]}")
                    for rank, variant in enumerate(variants)
                ]
            else:
                raise UnsupportedError(
                    f"{name} differs among {ranks} expert-parallel ranks, but belongs to neither "
                    "DeepSpeed's MoE layer nor AutoEP; other kinds of expert are not supported"
                )
    return joined
