"""The model as `save_pretrained` would write it: unwrapped, proven, and with a true config."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import (
    find_prefix,
    given_prefix,
    names_in,
    plain_name,
    several_models,
    split_off,
    unwrapped,
    usual_prefix,
)
from shardmill_workers.checkpoint.architectures.quantized import layer_of, quantized_names
from shardmill_workers.checkpoint.architectures.translation import HEAD_NAME, as_saved_model
from shardmill_workers.checkpoint.frameworks.huggingface.fitting import (
    Authority,
    Rules,
    authorities,
)
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import DType

_TYPE_KEYS = ("dtype", "torch_dtype")


@dataclass
class Published:
    model: TrainingState
    """Each `model_dtype` is the type to write."""
    heads: TrainingState = field(default_factory=lambda: TrainingState([]))
    """What a wrapper has beside the model."""
    classes: list[str] = field(default_factory=list)
    """Those that it is proven to fit. Without any, it has kept its names."""


def chosen_part(state: TrainingState, given: str) -> tuple[TrainingState, TrainingState]:
    """The model under `--strip-prefix`, which may be spelled with its wrappers or without."""
    if not any(name.startswith(given) for name in names_in(state)):
        state, given = unwrapped(state), plain_name(given)
    model, heads = split_off(state, given_prefix(names_in(state), given), is_chosen=True)
    return unwrapped(model), heads


def _refuse_second_model(names: list[str], known: set[str]) -> None:
    """One that lies inside the first, as an averaged copy may."""
    rest = [name for name in names if name not in known]
    prefix = find_prefix(rest, known)
    if prefix and sum(name.removeprefix(prefix) in known for name in rest) > len(known) / 2:
        raise several_models(["", prefix])


def _refuse_unproven_wrapper(outer: str, names: list[str]) -> None:
    """A language model has its head at the top. Nothing says if this class is an exception."""
    prefix = find_prefix(names, {HEAD_NAME})
    if prefix and all(name.startswith(prefix) for name in names):
        raise UnsupportedError(
            f"all weights lie under {outer + prefix!r}, as in a wrapper, but transformers lacks "
            f"the config's class, so that is unproven; give --strip-prefix {outer + prefix}, or "
            "keep the names with --format safetensors, without --bundle"
        )


def _require_quantized_model(state: TrainingState, authority: Authority) -> None:
    """A quantizer decides its layers' tensors, so only that each layer is there can be proven."""
    layers = set(map(layer_of, names_in(state)))
    may_lack = {layer_of(HEAD_NAME)} if (state.config or {}).get("tie_word_embeddings") else set()
    lacking = (set(map(layer_of, names)) - layers - may_lack for names in authority.spellings)
    if absent := min(lacking, key=len):
        raise UnsupportedError(
            f"this is not the config's {authority.class_name}: "
            f"the checkpoint lacks {name_some(sorted(absent))}"
        )


def _typed(state: TrainingState, dtype: DType | None) -> TrainingState:
    typed = [replace(p, model_dtype=dtype or p.model_dtype) for p in state.parameters]
    return replace(state, parameters=typed)


def _known_names(authority: Authority) -> set[str]:
    return {name for names in authority.spellings for name in names}


async def _by(authority: Authority, state: TrainingState, prefix: str, is_saved: bool) -> Published:
    model, heads = split_off(state, prefix, is_chosen=False)
    _refuse_second_model([p.name for p in model.parameters], _known_names(authority))
    if quantized_names(model) or (model.config or {}).get("quantization_config"):
        _require_quantized_model(model, authority)
        return Published(_typed(model, authority.dtype), heads, [authority.class_name])
    return Published(await authority.saved(model, is_saved), heads, [authority.class_name])


async def _by_what_fits(state: TrainingState, dtype: DType | None, is_saved: bool) -> Published:
    config, names = state.config or {}, names_in(state)
    errors, fitting, prefixes = [], [], set()
    for authority in authorities(config, dtype):
        known = _known_names(authority)
        prefix = find_prefix(names, known)
        if any(name.removeprefix(prefix) in known for name in names):
            prefixes.add(prefix)
        try:
            fitting.append((prefix, await _by(authority, state, prefix, is_saved)))
        except UnsupportedError as error:
            errors.append(error)
        if fitting and isinstance(authority, Rules):
            break
    # If the config names no class, the trunk of a broken model must not pass for a whole one.
    shortest = min(map(len, prefixes), default=None)
    if found := [own for prefix, own in fitting if shortest in (None, len(prefix))]:
        return replace(found[0], classes=[name for own in found for name in own.classes])
    if errors and "auto_map" not in config:
        raise errors[0]
    model, heads = split_off(state, usual_prefix(names), is_chosen=False)
    if config:
        _refuse_unproven_wrapper(usual_prefix(names), names_in(model))
    return Published(_typed(model, dtype), heads)


async def as_published(
    state: TrainingState, prefix: str | None, dtype: DType | None, *, is_saved: bool
) -> Published:
    """`is_saved` if `save_pretrained` wrote the source, and not a framework that trains."""
    state, heads = chosen_part(state, prefix) if prefix else (unwrapped(state), TrainingState([]))
    if state.naming != "own":
        state, model = as_saved_model(state)
        rules = Rules(model, dtype)
        return Published(await rules.saved(state, True), heads, [rules.class_name])
    if (packed := quantized_names(state)) and not (
        state.config is None or state.config.keys() & {"quantization_config", "auto_map"}
    ):
        raise UnsupportedError(
            f"{name_some(sorted(packed), 3)} are quantized, but the model's config has no "
            "quantization_config; give one that has with --model"
        )
    found = await _by_what_fits(state, dtype, is_saved)
    found.heads.parameters += heads.parameters
    return found


def _retyped(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Also the configs of the model's parts."""
    changes: dict[str, Any] = {key: name for key in _TYPE_KEYS if config.get(key)}
    parts = (key for key, part in config.items() if isinstance(part, dict) and "model_type" in part)
    return {**config, **changes, **{key: _retyped(config[key], name) for key in parts}}


def true_config(
    published: Published, tensors: Mapping[str, Tensor], *, fills_gaps: bool
) -> dict[str, Any] | None:
    """With the type of these tensors, which `from_pretrained` would otherwise cast them from."""
    if (config := published.model.config) is None:
        return None
    packed, sizes = quantized_names(published.model), Counter[str]()
    for name, tensor in tensors.items():
        if tensor.dtype.is_float and name not in packed:
            sizes[tensor.dtype.name] += tensor.numel
    if sizes and "model_type" in config:
        name = sizes.most_common(1)[0][0]
        config = _retyped(config, name)
        if fills_gaps and not any(map(config.get, _TYPE_KEYS)):
            config[_TYPE_KEYS[0]] = name
    if len(published.classes) == 1 and fills_gaps:
        config = {**config, "architectures": published.classes}
    return config


def config_bytes(config: Mapping[str, Any]) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
