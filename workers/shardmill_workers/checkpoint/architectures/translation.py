"""Moves a state between conventions, by way of the names that `save_pretrained` writes.

Every optimizer state moves as its weight does.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardmill_workers.checkpoint.architectures import megatron_config, megatron_names
from shardmill_workers.checkpoint.architectures.families import DEEPSEEK_V3, FAMILIES
from shardmill_workers.checkpoint.architectures.model import Model, model_of
from shardmill_workers.checkpoint.architectures.rules import Convention, Pairing
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor.findings import explain_note
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError, name_some

HEAD_NAME = "lm_head.weight"
HEAD_DIFFERS = (
    "the config ties {names} to the embedding, but the checkpoint holds other values for it; "
    "give --model a config with tie_word_embeddings false"
)
_DERIVED = re.compile(
    r"(inv_freq|freqs_cis|\.attn\.(masked_)?bias|_extra_state|tokens_per_expert)$|^mtp\."
)
"""What a model computes for itself, or keeps only while it trains."""
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def _split(parameter: Parameter, pairing: Pairing, model: Model) -> Iterator[Parameter]:
    try:
        parts = {s: pairing.split(tensor, model.sizes) for s, tensor in parameter.states.items()}
    except ValueError as error:
        raise UnsupportedError(
            f"{parameter.name} {list(parameter.shape)} does not fit the model's config: {error}"
        ) from None
    for name in parts[WEIGHT]:
        yield replace(parameter, name=name, states={s: parts[s][name] for s in parts}, hints={})


def _joined(parameters: Mapping[str, Parameter], pairing: Pairing, model: Model) -> Parameter:
    members = [parameters[name] for names in pairing.parts for name in names]
    first = members[0]

    def kind(p: Parameter) -> object:
        dtypes = {state: tensor.dtype for state, tensor in p.states.items()}
        return dtypes, p.role, as_number(p.scalars.get(STEP))

    if odd := next((member for member in members if kind(member) != kind(first)), None):
        raise UnsupportedError(
            f"{first.name} and {odd.name} become the one tensor {pairing.name}, but differ in "
            "their types, their steps, or in being trained"
        )
    states = {
        state: pairing.joined(
            {member.name: member.states[state] for member in members}, model.sizes
        )
        for state in first.states
    }
    return replace(first, name=pairing.name, states=states, hints={})


def _is_unused(name: str, model: Model) -> bool:
    """DeepSeek's layers for multi-token prediction are no part of transformers' model."""
    match = _LAYER.match(name) if model.family is DEEPSEEK_V3 else None
    is_extra_layer = match is not None and int(match[1]) >= model.sizes["layers"]
    return is_extra_layer or _DERIVED.search(name) is not None


def _with_saved_names(state: TrainingState, model: Model) -> dict[str, Parameter]:
    held = {parameter.name: parameter for parameter in state.parameters}
    held |= {name: replace(held[to], name=name) for name, to in state.aliases.items() if to in held}
    prefix = model.embedding.partition(".")[0] + "."
    if model.embedding not in held and model.embedding.removeprefix(prefix) in held:
        # Saved from the model without its head, as the first GPT-2 was.
        held = {n if n == HEAD_NAME else prefix + n: p for n, p in held.items()}
    untied = Model(model.family, {**model.config, "tie_word_embeddings": False})
    pairings = untied.pairings("live" if state.naming == "own" else state.naming)
    if state.naming != "own" and not pairings:
        raise UnsupportedError(
            f"there are no rules for a {model.family.model_type} of {state.naming}"
        )
    found: dict[str, Parameter] = {}
    for pairing in (pairing for pairing in pairings if pairing.name in held):
        found |= {part.name: part for part in _split(held.pop(pairing.name), pairing, model)}
    if twice := found.keys() & held.keys():
        raise UnsupportedError(f"the checkpoint holds {name_some(sorted(twice))} under two names")
    return found | {name: replace(parameter, name=name) for name, parameter in held.items()}


def _tie_head(found: dict[str, Parameter], state: TrainingState, model: Model) -> None:
    if model.sizes["untied"] or (head := found.pop(HEAD_NAME, None)) is None:
        return
    embedding = found.setdefault(model.embedding, replace(head, name=model.embedding))
    if head.weight.content is embedding.weight.content:
        return
    if (head.shape, head.weight.dtype) != (embedding.shape, embedding.weight.dtype):
        raise UnsupportedError(explain_note(HEAD_DIFFERS, [HEAD_NAME]))
    weight = embedding.weight.equal_to([head.weight], (HEAD_DIFFERS, HEAD_NAME))
    found[model.embedding] = replace(embedding, states=embedding.states | {WEIGHT: weight})


def _require_model(found: Mapping[str, Parameter], model: Model) -> None:
    wrong = [
        f"{name} is {list(found[name].shape)} instead of {list(shape)}"
        for name, shape in model.shapes.items()
        if name in found and found[name].shape != shape
    ]
    problems = {
        "the checkpoint lacks": [name for name in model.shapes if name not in found],
        "no rule takes": [name for name in found if name not in model.shapes],
        "by the config,": wrong,
    }
    if said := [f"{what} {name_some(names)}" for what, names in problems.items() if names]:
        raise UnsupportedError(
            f"this is not the config's {model.family.class_name}: {'; '.join(said)}"
        )


def to_saved(state: TrainingState, model: Model) -> TrainingState:
    """From any convention. Refuses unless the tensors are exactly the model's."""
    if state.naming == "megatron":
        state = megatron_names.by_layer(state)
    found = _with_saved_names(state, model)
    unused = [name for name in found if name not in model.shapes and _is_unused(name, model)]
    for name in unused:
        del found[name]
    vocabulary = model.sizes["vocab"]
    for name in (model.embedding, HEAD_NAME) if state.naming == "megatron" else ():
        if name in found and found[name].shape[0] > vocabulary:  # Megatron pads it
            found[name] = found[name].viewed(lambda tensor: tensor.narrow(0, 0, vocabulary))
    _tie_head(found, state, model)
    _require_model(found, model)
    return replace(
        state,
        parameters=[found[name] for name in model.shapes],
        aliases={} if model.sizes["untied"] else {HEAD_NAME: model.embedding},
        naming="own",
        config=dict(model.config),
        is_ordered=False,
        native=None,
        left_out=[*state.left_out, *unused],
    )


def from_saved(state: TrainingState, model: Model, convention: Convention) -> TrainingState:
    """`state` is what `to_saved` gave."""
    if state.no_groups:
        raise UnsupportedError(state.no_groups)
    held, parameters = {parameter.name: parameter for parameter in state.parameters}, []
    for pairing in model.pairings(convention):
        parameters.append(_joined(held, pairing, model))
        for name in (name for names in pairing.parts for name in names):
            del held[name]
    parameters = [*held.values(), *parameters]
    if convention == "live":
        return replace(state, parameters=parameters)
    return replace(state, parameters=parameters, aliases={}, naming=convention)


def as_saved_model(state: TrainingState) -> tuple[TrainingState, Model]:
    """As `to_saved`, for a state that only the rules can translate.

    Megatron's own settings give the config, or must agree with the one that is given.
    """
    if state.naming == "megatron":
        state, config = megatron_config.describe(megatron_names.by_layer(state))
        state = replace(state, config=config)
    if state.config is None:
        raise UnsupportedError("the checkpoint has no config of its model; give --model")
    if (model := model_of(state.config)) is None:
        raise UnsupportedError(
            f"there are rules only for the causal language models of {', '.join(FAMILIES)}, not "
            f"quantized, and the config is of a {state.config.get('architectures')!s:.200}; "
            "--format safetensors still gives the tensors under their own names"
        )
    return to_saved(state, model), model
