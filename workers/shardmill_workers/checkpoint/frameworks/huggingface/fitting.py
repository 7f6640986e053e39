"""Proves that a state is the model of its config, and gives it that model's names."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.families import DEEPSEEK_V3
from shardmill_workers.checkpoint.architectures.model import Model, model_of
from shardmill_workers.checkpoint.architectures.prefixes import under_every_name
from shardmill_workers.checkpoint.architectures.translation import HEAD_NAME, from_saved, to_saved
from shardmill_workers.checkpoint.containers.state_dicts import NOT_TIED
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor.sampling import samples_of
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import FLOAT32, DType

_IN_LAYER = re.compile(r"\.\d+\.")
_DEEPSEEKS_ROUTER = (".gate.weight", ".gate.e_score_correction_bias")


def with_parameters(state: TrainingState, named: Mapping[str, Parameter]) -> TrainingState:
    """The inverse of `under_every_name`: a tensor is stored under the first of its names."""
    first: dict[int, str] = {}
    stored = {name: first.setdefault(id(p.weight), name) for name, p in named.items()}
    return replace(
        state,
        parameters=[replace(named[name], name=name) for name in first.values()],
        aliases={name: to for name, to in stored.items() if name != to},
        native=None,
    )


async def as_one(first: Parameter, second: Parameter, name: str) -> Parameter | None:
    """One parameter for two that look equal; reading it proves that they are."""
    if first.weight is second.weight:
        return first
    if first.shape != second.shape:
        return None
    if (len(second.states), second.weight.dtype.size) > (
        len(first.states),
        first.weight.dtype.size,
    ):
        first, second = second, first
    own, other = first.weight, second.weight
    samples = await samples_of([own.cast(other.dtype, name), other])
    if samples[0] != samples[1]:
        return None
    proven = own.equal_to([other], (NOT_TIED, name)) if own.dtype == other.dtype else own
    return replace(first, states=first.states | {WEIGHT: proven})


class Authority(ABC):
    """Who knows a model's names and shapes. `dtype` is the type that it is to be written in."""

    class_name: str
    dtype: DType | None

    @property
    @abstractmethod
    def spellings(self) -> Sequence[Collection[str]]:
        """The model's names, in each form that transformers loads."""

    @abstractmethod
    async def live(self, state: TrainingState, is_saved: bool) -> TrainingState:
        """Under the names that it has in memory, with its ties. Refuses any other model."""

    @abstractmethod
    async def saved(self, state: TrainingState, is_saved: bool) -> TrainingState:
        """The same under the names that are saved, each `model_dtype` the type to write."""

    def _typed(self, state: TrainingState, in_fp32: Collection[str]) -> TrainingState:
        if self.dtype is None:
            return state
        typed = [
            replace(p, model_dtype=FLOAT32 if p.name in in_fp32 else self.dtype)
            for p in state.parameters
        ]
        return replace(state, parameters=typed)


class Rules(Authority):
    def __init__(self, model: Model, dtype: DType | None) -> None:
        self._model, self.class_name, self.dtype = model, model.family.class_name, dtype

    @property
    def spellings(self) -> Sequence[Collection[str]]:
        return [self._model.shapes.keys() | {HEAD_NAME}]

    async def live(self, state: TrainingState, is_saved: bool) -> TrainingState:
        return from_saved(to_saved(state, self._model), self._model, "live")

    async def saved(self, state: TrainingState, is_saved: bool) -> TrainingState:
        ends = _DEEPSEEKS_ROUTER if self._model.family is DEEPSEEK_V3 else ()
        in_fp32 = {name for name in self._model.shapes if name.endswith(ends)}
        return self._typed(to_saved(state, self._model), in_fp32)


class Transformers(Authority):
    def __init__(self, config: Mapping[str, Any], class_name: str, dtype: DType | None) -> None:
        from shardmill_workers.checkpoint.frameworks.huggingface.meta_model import MetaModel

        self._model = MetaModel(config, class_name, dtype)
        self.class_name, self.dtype = class_name, dtype

    @property
    def spellings(self) -> Sequence[Collection[str]]:
        return [{names[0] for names in self._model.ties}, self._model.saved_names]

    def _lacking(self, named: Collection[str]) -> list[str]:
        absent = (own[0] for own in self._model.ties if not any(name in named for name in own))
        return [name for name in absent if not self._model.may_lack(name)]

    def _require_model(self, named: Mapping[str, Parameter], may_have_heads: bool) -> None:
        """A published model often has the heads of its pretraining too, but no further layer."""
        model = self._model
        wrong = [
            f"{name} is {list(named[name].shape)} instead of {list(shape)}"
            for name, shape in model.shapes.items()
            if name in named and named[name].shape != shape
        ]
        more = [name for name in named if name not in model.shapes and not model.ignores(name)]
        problems = {
            "the checkpoint lacks": self._lacking(named),
            "the model has no": [n for n in more if not may_have_heads or _IN_LAYER.search(n)],
            "by the config,": wrong,
        }
        if said := [f"{what} {name_some(names)}" for what, names in problems.items() if names]:
            raise UnsupportedError(
                f"this is not the config's {self.class_name}: {'; '.join(said)}; "
                "give the right config with --model"
            )

    async def _tied(self, named: Mapping[str, Parameter]) -> dict[str, Parameter]:
        """As in `from_pretrained`, two weights that differ stay two, whatever the config says."""
        tied: dict[str, Parameter] = {}
        for names in self._model.ties:
            if not (present := [name for name in names if name in named]):
                continue
            one, apart = named[present[0]], {}
            for name in present[1:]:
                if named[name].weight is named[present[0]].weight:
                    continue
                if both := await as_one(one, named[name], name):
                    one = both
                else:
                    apart[name] = named[name]
            tied |= dict.fromkeys(names, one) | apart
        return tied

    async def live(self, state: TrainingState, is_saved: bool) -> TrainingState:
        model, named = self._model, under_every_name(state)
        # A few conversions keep a tensor's name, so only its origin says whether it had them.
        if self._lacking(named) or (is_saved and model.saved_names <= named.keys()):
            named = model.as_live(named)
        self._require_model(named, is_saved)
        tied = await self._tied(named)
        parameters, aliases = [], {}
        for names in model.ties:
            for name in (name for name in names if name in tied):
                if name != names[0] and tied[name] is tied[names[0]]:
                    aliases[name] = names[0]
                else:
                    role = "buffer" if name in model.buffers else tied[name].role
                    parameters.append(replace(tied[name], name=name, role=role))
        left_out = [*state.left_out, *(name for name in named if name not in tied)]
        return replace(
            state, parameters=parameters, aliases=aliases, native=None, left_out=left_out
        )

    async def saved(self, state: TrainingState, is_saved: bool) -> TrainingState:
        state = self._typed(await self.live(state, is_saved), self._model.fp32_names)
        saved = self._model.as_saved({parameter.name: parameter for parameter in state.parameters})
        aliases = {name: to for name, to in state.aliases.items() if to in saved}
        return replace(state, parameters=list(saved.values()), aliases=aliases)


def authorities(
    config: Mapping[str, Any] | None, dtype: DType | None = None
) -> Iterator[Authority]:
    """Those to try in turn, the cheapest first. There are none for a model with its own code."""
    if config is None or "model_type" not in config:
        return
    if model := model_of({k: v for k, v in config.items() if k != "quantization_config"}):
        yield Rules(model, dtype)
    from shardmill_workers.checkpoint.frameworks.huggingface.meta_model import classes_for

    names = classes_for(config)
    for name in names:
        try:
            authority = Transformers(config, name, dtype)
        except UnsupportedError:
            if len(names) > 1:  # a config that names no class need not suit them all
                continue
            if "auto_map" in config:
                return
            raise
        yield authority


async def as_live_model(state: TrainingState) -> TrainingState:
    """Of a folder that `save_pretrained` wrote. A model with its own code keeps its names."""
    config, errors = state.config or {}, []
    for authority in () if config.get("quantization_config") else authorities(config):
        try:
            return await authority.live(state, is_saved=True)
        except UnsupportedError as error:
            errors.append(error)
    if errors and "auto_map" not in config:
        raise errors[0]
    return state
