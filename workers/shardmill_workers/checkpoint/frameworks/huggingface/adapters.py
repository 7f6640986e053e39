"""Sorts the tensors of a PEFT run into its adapters and its base, by their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardmill_workers.checkpoint.architectures.peft_names import OF_A_FILE, TUNED, file_key
from shardmill_workers.checkpoint.architectures.prefixes import (
    names_in,
    several_models,
    split_off,
    under_every_name,
    unwrapped,
    usual_prefix,
)
from shardmill_workers.checkpoint.frameworks.huggingface.publishing import chosen_part
from shardmill_workers.checkpoint.state import Parameter, TrainingState
from shardmill_workers.errors import UnsupportedError, name_some

PEFT_PREFIX = "base_model.model."
DEFAULT = "default"
_UNSAVED = ("ranknum", "trainable_tokens_original")
_OF_ANY_METHOD = re.compile(
    r"(^|\.)(base_model\.model|prompt_encoder\.[^.]+\.embedding|base_layer)\."
)
_OF_ANOTHER_METHOD = re.compile(r"\.default(\.|$)")
_AROUND_BASE = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")

Named = dict[str, Parameter]


def is_peft_run(state: TrainingState) -> bool:
    """LoRA layers of a model's own, with no base layer inside, are plain weights."""
    names = names_in(state)
    has_no_base = state.excludes_frozen and any(map(TUNED.search, names))
    return state.is_adapter or has_no_base or any(map(_OF_ANY_METHOD.search, names))


def base_name(name: str) -> str:
    """What a tensor was called before peft wrapped its layer."""
    return _AROUND_BASE.sub("", name)


@dataclass
class PeftRun:
    adapters: dict[str, Named]
    """By their names. The keys are those of peft's file, without its prefix."""
    base: Named
    """What the checkpoint has of the model itself, under its live names without the prefix."""
    heads: TrainingState
    left_out: list[str]
    may_be_wrapped: bool = False
    """Whether no prefix of peft's showed where the model's own names begin."""

    @property
    def has_base(self) -> bool:
        """An adapter's file has the base layers of its embeddings, but no others."""
        keys = [key for own in self.adapters.values() for key in own]
        layers = [key.partition(".lora_")[0] for key in keys if ".lora_A" in key]
        held = {
            name.partition(".base_layer.")[0] for name in self.base if not name.endswith("bias")
        }
        return held.issuperset(layers) and any(".base_layer." in name for name in self.base)

    @property
    def knows_roles(self) -> bool:
        """Weights without an optimizer do not say which of them were frozen."""
        inner = [p for name, p in self.base.items() if name.endswith(".base_layer.weight")]
        return not inner or any(parameter.role != "trained" for parameter in inner)

    def changed_base(self, bias: object) -> Named:
        """What training changed beside the adapters. `bias` is the config's setting."""

        def is_changed(name: str, parameter: Parameter) -> bool:
            if ".original_module." in name:
                return False
            if name.endswith(_STATISTICS):
                return True
            if self.knows_roles:
                return parameter.role == "trained"
            return bias not in (None, "none") and name.endswith(
                ".bias" if bias == "all" else ".base_layer.bias"
            )

        return {name: p for name, p in self.base.items() if is_changed(name, p)}

    def under(self, prefix: str) -> "PeftRun":
        """Without a wrapper's prefix. What was trained beside the model joins the heads."""

        def inside(named: Named) -> Named:
            return {n.removeprefix(prefix): p for n, p in named.items() if n.startswith(prefix)}

        if strays := [n for own in self.adapters.values() for n in own if not n.startswith(prefix)]:
            raise several_models([prefix, strays[0].partition(".")[0] + "."])
        base = TrainingState([replace(p, name=name) for name, p in self.base.items()])
        heads = split_off(base, prefix, is_chosen=False)[1].parameters
        return replace(
            self,
            adapters={name: inside(own) for name, own in self.adapters.items()},
            base=inside(self.base),
            heads=TrainingState(self.heads.parameters + heads),
            may_be_wrapped=False,
        )


def unknown_method(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} is of a PEFT method other than LoRA, AdaLoRA, IA3, LoHa and LoKr, whose adapter "
        "cannot be written; `shardmill zero_to_fp32` gives the tensors under their own names"
    )


def _peft_prefixes(names: Iterable[str]) -> list[str]:
    matches = (re.match(r"(.*?\.)??base_model\.model\.", name) for name in names)
    return list(dict.fromkeys(match[0] for match in matches if match))


def _inside_wrappers(
    state: TrainingState, given: str | None
) -> tuple[TrainingState, TrainingState, bool]:
    state, heads = unwrapped(state), []
    if given and len(_peft_prefixes(names_in(state))) != 1:
        state, beside = chosen_part(state, given)
        heads = beside.parameters
    if len(prefixes := _peft_prefixes(names_in(state))) > 1:
        raise several_models(prefix.removesuffix(PEFT_PREFIX) for prefix in prefixes)
    prefix = prefixes[0] if prefixes else usual_prefix(names_in(state))
    state, beside = split_off(state, prefix, is_chosen=bool(given))
    return state, TrainingState(heads + beside.parameters), not (prefixes or given)


def peft_run(state: TrainingState, given_prefix: str | None) -> PeftRun:
    if state.is_adapter:
        held = under_every_name(state)
        own = {name.removeprefix(PEFT_PREFIX): parameter for name, parameter in held.items()}
        return PeftRun({DEFAULT: own}, {}, TrainingState([]), state.left_out)
    state, heads, may_be_wrapped = _inside_wrappers(state, given_prefix)
    run = PeftRun({}, {}, heads, state.left_out, may_be_wrapped)
    has_tuner, unnamed = False, Named()
    for name, parameter in under_every_name(state).items():
        if (match := TUNED.search(f".{name}")) is None:
            (unnamed if OF_A_FILE.search(name) else run.base)[name] = parameter
            continue
        has_tuner |= match[1] != "modules_to_save"
        is_tied_delta = match[1] == "trainable_tokens_delta" and name in state.aliases
        if match[1] not in _UNSAVED and not is_tied_delta:
            run.adapters.setdefault(match[2], {})[file_key(name)] = parameter
    if unnamed:  # under FSDP, the Trainer saves one adapter with the keys of peft's file
        has_tuner = True
        run.adapters.setdefault(next(iter(run.adapters), DEFAULT), {}).update(unnamed)
    strange = [name for name in run.base if _OF_ANOTHER_METHOD.search(name)]
    if strange or not has_tuner:
        trained = [*strange, *(p.name for p in heads.parameters), *state.named("trained")]
        raise unknown_method(f"the checkpoint, with {name_some(trained, 2)},")
    return run
