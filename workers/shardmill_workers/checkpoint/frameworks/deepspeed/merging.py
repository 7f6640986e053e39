"""From DeepSpeed's description to the training state: whole tensors, with all ranks joined."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.megatron_names import are_megatron_deepspeeds
from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.named_weights import naming_of
from shardmill_workers.checkpoint.frameworks.deepspeed.description import (
    Checkpoint,
    ModelSlice,
    step_of,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.experts import join_experts
from shardmill_workers.checkpoint.frameworks.deepspeed.tensor_parallel import (
    STAGES_DIFFER,
    guess_error,
    join_slices,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.tp_patterns import (
    FIRST_STAGE,
    INFO_KEY,
    Patterns,
)
from shardmill_workers.checkpoint.state import STEP, Parameter, TrainingState, plain_settings
from shardmill_workers.checkpoint.tensor.sampling import SAMPLE_BYTES
from shardmill_workers.errors import ShardmillError, UnsupportedError, name_some
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.formats.floats import decode
from shardmill_workers.formats.inert import Instance, same
from shardmill_workers.transfer.fetching import peek

_MOST_DRIFT = 0.02


def shard_parameters(checkpoint: Checkpoint, mp: int) -> list[Parameter]:
    """All that one model-parallel rank holds, each with its step, wherever that was kept."""
    shard, file = checkpoint.shards[mp], checkpoint.model_states[mp]
    trained = list(shard.optimizer.parameters())
    if checkpoint.layout != "universal":
        with blame_file(file.location):
            trained = join_experts(shard.optimizer.groups, file.tree, shard.model_dtypes)
    for index, parameter in enumerate(trained):
        step = step_of(parameter, shard.optimizer)
        if step is not None and STEP not in parameter.scalars:
            trained[index] = replace(parameter, scalars={**parameter.scalars, STEP: step})
    held = trained + shard.untrained
    for parameter in held:
        parameter.model_dtype = shard.model_dtypes.get(parameter.name)
    return held


def _patterns(checkpoint: Checkpoint, given: dict[str, Any] | None) -> Patterns:
    file = checkpoint.model_states[0]
    with blame_file(file.location):
        patterns = Patterns(file.tree.get(INFO_KEY) or {}, given)
    if checkpoint.tp > 1 and given is None and not patterns.are_given:
        raise UnsupportedError(
            f"{file.location} is one of {checkpoint.tp} tensor-parallel slices, but no "
            f"{INFO_KEY} in it says how they join; give the patterns with --tp-patterns FILE"
        )
    return patterns


def _slices(checkpoint: Checkpoint, stage: int) -> list[list[Parameter]]:
    ranks = range(stage * checkpoint.tp, (stage + 1) * checkpoint.tp)
    held = [{p.name: p for p in shard_parameters(checkpoint, mp)} for mp in ranks]
    for mp, own in zip(ranks, held, strict=True):
        if odd := own.keys() ^ held[0].keys():
            raise UnsupportedError(
                f"{checkpoint.model_states[ranks[0]].location} and its tensor-parallel peer "
                f"{checkpoint.model_states[mp].name} do not both hold {name_some(sorted(odd))}"
            )
    return [[own[name] for own in held] for name in held[0]]


def _are_alike(first: bytes, second: bytes, dtype: DType) -> bool:
    """Replicas can drift apart a little."""
    if first == second or not dtype.is_float or len(first) != len(second):
        return first == second
    one, other = (decode(data, dtype).astype("float64") for data in (first, second))
    return bool(abs(one - other).max() <= _MOST_DRIFT * abs(one).max())


async def _look_replicated(assumed: Sequence[Sequence[Parameter]]) -> list[str]:
    pairs = [slices[:2] for slices in assumed if slices[0].numel]
    samples = await peek([piece.weight.content for pair in pairs for piece in pair], SAMPLE_BYTES)
    return [
        first.name
        for i, (first, _) in enumerate(pairs)
        if _are_alike(samples[2 * i], samples[2 * i + 1], first.weight.dtype)
    ]


def _place_groups(settings: list[dict[str, Any]], shard: ModelSlice) -> list[int]:
    """Find a stage's groups among those of the stages before it, or add them."""
    places = []
    for index, own in enumerate(shard.optimizer.settings):
        plain = plain_settings(own)
        order = sorted(range(len(settings)), key=lambda place: place != index)
        place = next((p for p in order if same(plain_settings(settings[p]), plain)), len(settings))
        settings[place:] = settings[place:] or [own]
        places.append(place)
    return places


def _tied_across_stages(copies: Sequence[Parameter], patterns: Patterns) -> Parameter:
    first = copies[0]
    if len(copies) == 1 or patterns.find(FIRST_STAGE, first.name):
        return first
    note = (STAGES_DIFFER, first.name)
    states = {
        state: tensor.equal_to([copy.states[state] for copy in copies[1:]], note)
        for state, tensor in first.states.items()
    }
    return replace(first, states=states)


async def _merge(checkpoint: Checkpoint, given_patterns: dict[str, Any] | None) -> TrainingState:
    first = checkpoint.shards[0]
    model = TrainingState([], dict(first.aliases), list(first.optimizer.settings))
    patterns = _patterns(checkpoint, given_patterns)
    copies: dict[str, list[Parameter]] = {}
    assumed = []
    for stage in range(checkpoint.pp):
        shard = checkpoint.shards[stage * checkpoint.tp]
        model.aliases |= shard.aliases
        places = _place_groups(model.groups, shard)
        for slices in _slices(checkpoint, stage):
            joined, is_assumed = join_slices(slices, patterns)
            joined.group = None if joined.group is None else places[joined.group]
            copies.setdefault(joined.name, []).append(joined)
            assumed += [slices] if is_assumed else []
    with blame_file(checkpoint.model_states[-1].location):
        model.parameters = [_tied_across_stages(tied, patterns) for tied in copies.values()]
    if given_patterns and (unused := Patterns(given_patterns).unused(list(copies))):
        raise ShardmillError(
            f"no name matches these of --tp-patterns, from its start: {name_some(unused)}; "
            "`shardmill inspect --tensors` lists the names"
        )
    if suspect := await _look_replicated(assumed):
        raise guess_error(suspect)
    return model


def _unmerged(checkpoint: Checkpoint) -> TrainingState:
    """The slices of tensor-parallel rank 0. Those of a universal checkpoint are whole."""
    stages = range(0, len(checkpoint.shards), checkpoint.tp)
    parameters = {p.name: p for mp in stages for p in shard_parameters(checkpoint, mp)}
    first = checkpoint.shards[0]
    return TrainingState(list(parameters.values()), dict(first.aliases), first.optimizer.settings)


def _require_halves(state: TrainingState, checkpoint: Checkpoint) -> None:
    """Under SwiGLU each slice has a share of the gate and one of the up projection."""
    arguments = checkpoint.metadata.get("args")
    if checkpoint.tp > 1 and isinstance(arguments, Instance) and arguments.attributes.get("swiglu"):
        gated = (p for p in state.parameters if ".dense_h_to_4h." in p.name)
        if whole := [p.name for p in gated if not any("sub_params" in key for key in p.hints)]:
            raise UnsupportedError(
                f"the run has --swiglu, but no pattern says that {name_some(whole)} have two "
                "halves; give --tp-patterns parameter_with_2_sub_params_cat_dim_0"
            )


def _has_models_order(checkpoint: Checkpoint) -> bool:
    has_joined_experts = checkpoint.layout == "universal" and checkpoint.metadata.get("num_experts")
    if checkpoint.is_unordered or checkpoint.is_pipeline or checkpoint.ep > 1 or has_joined_experts:
        return False
    shard = checkpoint.shards[0]
    places = {name: place for place, name in enumerate(shard.model_dtypes)}
    groups = (
        [places[p.name] for p in group.parameters if p.name in places]
        for group in shard.optimizer.groups
    )
    return all(own == sorted(own) for own in groups)


async def training_state(
    checkpoint: Checkpoint, patterns: dict[str, Any] | None, is_wanted_whole: bool
) -> TrainingState:
    if checkpoint.layout == "universal":
        state = _unmerged(checkpoint)
    elif not is_wanted_whole:
        state = replace(_unmerged(checkpoint), no_tensors="its slices were not joined")
    else:
        try:
            state = await _merge(checkpoint, patterns)
            _require_halves(state, checkpoint)
        except UnsupportedError as error:
            state = replace(_unmerged(checkpoint), no_tensors=str(error))
    samples = checkpoint.metadata.get("global_samples")
    arguments = checkpoint.metadata.get("args")
    names = [parameter.name for parameter in state.parameters]
    naming = naming_of(names) if checkpoint.spare_groups else "own"  # as its first source had
    return replace(
        state,
        naming="megatron" if are_megatron_deepspeeds(names) else naming,
        scheduler=checkpoint.metadata.get("lr_scheduler"),
        arguments=arguments.attributes if isinstance(arguments, Instance) else None,
        decouples_decay=checkpoint.config.decouples_decay,
        step=checkpoint.step,
        samples=samples if type(samples) is int else None,
        is_ordered=_has_models_order(checkpoint),
        excludes_frozen=checkpoint.excludes_frozen,
        no_optimizer=checkpoint.no_optimizer,
        no_untrained=checkpoint.no_untrained,
        native=checkpoint,
        signature=[file.signature for file in checkpoint.files],
        absent=checkpoint.absent,
        warnings=checkpoint.warnings,
    )
