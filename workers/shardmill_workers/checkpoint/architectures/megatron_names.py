"""Megatron's spellings of a model: layers stacked or numbered, norms fused or not, old or new."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import methodcaller

from shardmill_workers.checkpoint.state import Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import stack
from shardmill_workers.errors import UnsupportedError

EMBEDDING = "embedding.word_embeddings.weight"
EXPERTS = ".experts.experts."
_STACKED = re.compile(r"(decoder\.layers\.)(?!\d)(.*)")
_NUMBERED = re.compile(r"(decoder\.layers\.)(\d+)\.(.*)")
_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
}
_LATENT_NORMS = {"self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_"}
_BEFORE_CORE = {
    "self_attention.query_key_value.": "self_attention.linear_qkv.",
    "self_attention.dense.": "self_attention.linear_proj.",
    "attention.query_key_value.": "self_attention.linear_qkv.",
    "attention.dense.": "self_attention.linear_proj.",
    "mlp.dense_h_to_4h.": "mlp.linear_fc1.",
    "mlp.dense_4h_to_h.": "mlp.linear_fc2.",
    "input_norm.": "input_layernorm.",
    "post_attention_layernorm.": "pre_mlp_layernorm.",
    "post_attention_norm.": "pre_mlp_layernorm.",
}
_OLD_MODEL = re.compile(r"(module\.)*(language_model\.)?((encoder|transformer)\.)?")
_OLD_NAME = re.compile(r"(^\d+|layers\.\d+)\.(self_attention\.dense|mlp\.dense_h_to_4h)\.")
_OLD_ENDS = (
    (
        re.compile(r"(tied_modules\.embed|embedding|\d+)\.(word|position)_embeddings\."),
        r"embedding.\2_embeddings.",
    ),
    (re.compile(r"final_(layer)?norm\.|\d+\.(?=(weight|bias)$)"), "decoder.final_layernorm."),
    (re.compile(r"\d+\.lm_head\."), "output_layer."),
)


def are_megatron_deepspeeds(names: Collection[str]) -> bool:
    has_embedding = any(
        re.search(r"(^\d+|embed|embedding)\.word_embeddings\.weight$", n) for n in names
    )
    return has_embedding and any(map(_OLD_NAME.search, names))


def _respelled(name: str, table: Mapping[str, str]) -> str:
    return next(
        (new + name.removeprefix(old) for old, new in table.items() if name.startswith(old)), name
    )


def core_names(names: Collection[str]) -> dict[str, str]:
    """For the models from before Megatron-core. A pipeline numbers all its modules in one row."""
    if not any(map(_OLD_NAME.search, names)):
        return {name: name for name in names}
    short = {name: _OLD_MODEL.sub("", name, count=1).removeprefix("layers.") for name in names}
    numbers = sorted({int(own.partition(".")[0]) for own in short.values() if _OLD_NAME.match(own)})
    layers, found = {str(number): index for index, number in enumerate(numbers)}, {}
    for name, own in short.items():
        number, _, rest = own.partition(".")
        if number in layers:
            found[name] = f"decoder.layers.{layers[number]}.{_respelled(rest, _BEFORE_CORE)}"
        else:
            ends = (pattern.sub(new, own, 1) for pattern, new in _OLD_ENDS if pattern.match(own))
            found[name] = next(ends, own)
    return found


def spellings(key: str, is_latent: bool) -> list[str]:
    """A norm's key as a part of the next linear, and as a module of its own; or else the key."""
    for apart, fused in (_FUSED_NORMS | (_LATENT_NORMS if is_latent else {})).items():
        if match := re.fullmatch(rf"(decoder\.layers\.(?:\d+\.)?)(?:{apart}|{fused})(\w+)", key):
            return [match[1] + fused + match[2], match[1] + apart + match[2]]
    return [key]


def has_latent_attention(names: Iterable[str]) -> bool:
    return any("linear_kv_up_proj" in name for name in names)


def stacked_axes(key: str) -> int:
    """How many leading axes of a `torch_dist` tensor count layers and experts."""
    return bool(_STACKED.fullmatch(key)) + (EXPERTS in key)


def by_layer(state: TrainingState) -> TrainingState:
    """Each layer's tensors apart, in the one spelling that the rules have."""
    names = [parameter.name for parameter in state.parameters]
    renamed, is_latent = core_names([*names, *state.aliases]), has_latent_attention(names)
    found: dict[str, Parameter] = {}
    for parameter in state.renamed(renamed).parameters:
        layers = [parameter]
        if match := _STACKED.fullmatch(parameter.name):
            layers = [
                parameter.viewed(methodcaller("select", 0, n), f"{match[1]}{n}.{match[2]}")
                for n in range(parameter.shape[0])
            ]
        for layer in layers:
            if (name := spellings(layer.name, is_latent)[0]) in found:
                raise UnsupportedError(f"the checkpoint holds {name} under two names")
            found[name] = replace(layer, name=name)
    return replace(state, parameters=list(found.values()), aliases={}, native=None)


def stacked(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Megatron stacks the layers of a model in which all are alike."""
    layers: defaultdict[str, dict[int, Parameter]] = defaultdict(dict)
    others = []
    for parameter in parameters:
        if match := _NUMBERED.fullmatch(parameter.name):
            layers[match[1] + match[3]][int(match[2])] = parameter
        else:
            others.append(parameter)
    count = 1 + max((max(own) for own in layers.values()), default=0)
    if any(len(own) != count for own in layers.values()):
        return list(parameters)
    for key, own in layers.items():
        if len({(p.role, *p.states) for p in own.values()}) > 1:
            raise UnsupportedError(
                f"only some layers' {key} are trained, which Megatron cannot hold"
            )
        states = {s: stack([own[n].states[s] for n in range(count)]) for s in own[0].states}
        others.append(replace(own[0], name=key, states=states))
    return others
