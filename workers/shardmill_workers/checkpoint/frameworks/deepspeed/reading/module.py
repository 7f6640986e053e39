"""Sorts a model's own state dict into buffers, frozen weights and tied names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import find_prefix, plain_name
from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.torch_file import TorchFile
from shardmill_workers.checkpoint.frameworks.deepspeed.description import ModelSlice, Optimizer
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, Role
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.formats.torch_pickle import as_view, holds_tensors

_LISTS_OF_NAMES = ("frozen_param_shapes", "buffer_names", "shared_params")


@dataclass
class StateDict:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    twins: dict[str, list[str]] = field(default_factory=dict)
    """For each name: all the names of the very same elements."""
    others: list[str] = field(default_factory=list)
    """The entries that are not tensors."""
    wrapped: list[str] = field(default_factory=list)
    """Those of them that are weights in some wrapper."""
    saved_names: dict[str, str] = field(default_factory=dict)

    def add(self, file: TorchFile, saved: Mapping[str, Any], prefix: str = "") -> None:
        by_view: dict[object, list[str]] = {}
        with blame_file(file.location):
            for key, value in saved.items():
                name = prefix + key
                if (tensor := file.tensor(value)) is not None:
                    self.tensors[name] = tensor
                    twins = by_view.setdefault(as_view(value), []) if tensor.numel else []
                    twins.append(name)
                    self.twins[name] = twins
                elif value is not None:
                    self.others.append(name)
                    if holds_tensors(value) and not name.endswith("_extra_state"):
                        self.wrapped.append(name)


def _parameter_names(keys: Collection[str], metadata: Mapping[str, Any]) -> dict[str, str]:
    """For the keys of a state dict that leaves out a wrapper, which the parameters' names have."""
    groups = metadata.get("param_shapes") or ()
    listed = [metadata.get(key) or () for key in _LISTS_OF_NAMES]
    own = {
        str(n)
        for names in (*([groups] if isinstance(groups, dict) else groups), *listed)
        for n in names
    }
    absent = {plain_name(name): name for name in own if name not in keys}
    spare = [key for key in keys if key not in own]
    if not absent or not spare:
        return {}
    prefix = find_prefix(absent, set(map(plain_name, spare)))
    found = {key: name for key in spare if (name := absent.get(prefix + plain_name(key)))}
    # Stage 1 lists no frozen parameters. They lie under the wrapper as the others do.
    outside = {plain_name(name).partition(".")[0] for name in own if not name.startswith(prefix)}
    inside = (key for key in spare if found and key.partition(".")[0] not in outside)
    return {key: prefix + key for key in inside if prefix and not key.startswith(prefix)} | found


def read_module(model_states: TorchFile) -> StateDict:
    state_dict, module = StateDict(), model_states.tree.get("module")
    if isinstance(module, dict):
        with blame_file(model_states.location):
            names = _parameter_names(module, model_states.tree)
        state_dict.add(
            model_states, {names.get(key) or key: value for key, value in module.items()}
        )
        state_dict.saved_names = {name: key for key, name in names.items()}
    return state_dict


def untrained(name: str, tensor: Tensor, role: Role) -> Parameter:
    return Parameter(name, {WEIGHT: tensor}, role=role)


def whole_frozen(model_states: TorchFile) -> list[Parameter]:
    """Stage 2 lists them; stage 1 leaves them in the module alone."""
    with blame_file(model_states.location):
        fragments = model_states.tree.get("frozen_param_fragments") or {}
        return [
            untrained(n, model_states.required_tensor(t), "frozen") for n, t in fragments.items()
        ]


def find_aliases(
    metadata: Mapping[str, Any], state_dict: StateDict, stored: Collection[str]
) -> dict[str, str]:
    aliases = {str(k): str(v) for k, v in (metadata.get("shared_params") or {}).items()}
    for layer in metadata.get("ds_autoep_layers") or ():
        # AutoEP registers its router twice, which `shared_params` does not see.
        gate, router = (f"{layer['module_path']}.{child}." for child in ("gate", "router"))
        twice = [name for name in state_dict.tensors if name.startswith(gate)]
        aliases |= {n: twin for n in twice if (twin := router + n.removeprefix(gate)) in stored}
    buffers = set(metadata.get("buffer_names") or ())
    for name, twins in state_dict.twins.items():
        first = next((twin for twin in twins if twin in stored), twins[0])
        if first != name and name not in buffers:
            aliases.setdefault(name, first)
    return {name: target for name, target in aliases.items() if name not in stored}


def assemble_shard(
    optimizer: Optimizer,
    frozen: list[Parameter],
    state_dict: StateDict,
    metadata: Mapping[str, Any],
    *,
    trained: Collection[str],
    holds_weights: bool,
) -> ModelSlice:
    """`holds_weights` is false in stage 3, where the state dict's parameters are empty."""
    stored = {*trained, *(parameter.name for parameter in frozen)}
    aliases = find_aliases(metadata, state_dict, stored)
    buffers = set(metadata.get("buffer_names") or ())
    listed = metadata.get("frozen_param_shapes")
    found = list(frozen)
    for name, tensor in state_dict.tensors.items():
        if name in stored or name in aliases:
            continue
        if name in buffers or name.endswith("_extra_state"):
            found.append(untrained(name, tensor, "buffer"))
        elif holds_weights or tensor.numel:
            is_frozen = listed is None or name in listed
            found.append(untrained(name, tensor, "frozen" if is_frozen else "buffer"))
    stored.update(parameter.name for parameter in found)
    aliases = {name: target for name, target in aliases.items() if target in stored}
    dtypes = {name: tensor.dtype for name, tensor in state_dict.tensors.items()}
    return ModelSlice(optimizer, found, aliases, dtypes, state_dict.saved_names)
