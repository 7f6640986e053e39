"""From Megatron's weights, optimizer states and groups to a training state."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardmill_workers.checkpoint.architectures.megatron_names import stacked_axes
from shardmill_workers.checkpoint.frameworks.megatron.buckets import MASTER
from shardmill_workers.checkpoint.frameworks.megatron.run_settings import RunSettings, values_of
from shardmill_workers.checkpoint.frameworks.megatron.slots import BUFFERS, Slot, restacked
from shardmill_workers.checkpoint.state import STEP, WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.transfer.computed import RoundsTo

States = dict[str, Tensor]

UNPROVEN = (
    "the optimizer's master weights do not round to the model's in {names}, so its state is "
    "scrambled or damaged; the weights alone still export, with --format hf or safetensors and "
    "no --dtype wider than the model's"
)
SCHEDULE = "Megatron's schedule"
_TORCH_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum")
_ENDS = ("embedding.word_embeddings.", "output_layer.")


def _proven(master: Tensor, weight: Tensor, name: str) -> Tensor:
    if not master.dtype.is_float or not weight.dtype.is_float:
        raise UnsupportedError(
            f"{name} is {weight.dtype.name} and its master {master.dtype.name}, as under FP8 "
            "weights or store_param_remainders, so the optimizer's state cannot be proven"
        )
    if master.shape != weight.shape:
        raise UnsupportedError(f"the optimizer's state of {name} has another shape than it has")
    dtypes, contents = (master.dtype, weight.dtype), (master.content, weight.content)
    return master.holding(RoundsTo(contents, dtypes, (UNPROVEN, name)))


def proven(states: States, weight: Tensor, name: str) -> States:
    """Whoever reads the master weight checks it against the model's."""
    return {s: _proven(t, weight, name) if s == MASTER else t for s, t in states.items()}


def states_by_key(slots: Iterable[Slot]) -> dict[str, States]:
    found: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        for state, shares in slot.states.items():
            if state == MASTER:  # share by share, so that each is still read in one stretch
                pairs = zip(shares, slot.shares, strict=True)
                shares = [_proven(master, weight, slot.key) for master, weight in pairs]
            found[slot.key][state].append((slot.index, slot.joined(shares)))
    return {key: {s: restacked(own) for s, own in found[key].items()} for key in found}


def note_settings(run: RunSettings, trees: Any) -> None:
    """Ranks repeat the groups, and experts have twins of them. An empty one counts no steps."""
    found: dict[str, dict[str, Any]] = {}
    for group in (group for groups in values_of(trees, "param_groups") for group in groups):
        own = {k: as_number(v) for k, v in group.items() if k != "params"}
        own["is_expert_parallel"] = False
        identity = repr(sorted((k, v) for k, v in own.items() if k != STEP))
        found[identity] = own | found.get(identity, {})
    run.groups, run.scaler = list(found.values()), next(values_of(trees, "grad_scaler"), None)


def _groups_of(key: str, weight: Tensor, run: RunSettings) -> list[int]:
    """Megatron does not save the groups' members, so this repeats its rules."""
    a, groups = run.arguments, list(enumerate(run.groups))
    is_vector = len(weight.shape) - stacked_axes(key) == 1 or key.endswith("bias")
    is_qk_norm = any(f".{letter}_layernorm." in key for letter in "qk")
    decays = not is_vector or bool(is_qk_norm and a.get("apply_wd_to_qk_layernorm"))
    groups = [(n, g) for n, g in groups if bool(g.get("wd_mult", 1)) == decays] or groups

    def is_apart(group: Mapping[str, Any]) -> bool:
        rate = a.get("decoupled_lr")
        return bool(group.get("is_decoupled_lr") or (rate and group.get("max_lr") == rate))

    is_end = key.startswith(_ENDS)
    return [n for n, _ in [(n, g) for n, g in groups if is_apart(g) == is_end] or groups]


def _torch_settings(group: Mapping[str, Any], run: RunSettings) -> dict[str, Any]:
    settings = {key: group[key] for key in _TORCH_SETTINGS if key in group}
    if run.arguments.get("decoupled_weight_decay") is False:
        settings["adam_w_mode"] = False
    return settings


def _optimizer_step(run: RunSettings) -> Any:
    counts = [group[STEP] for group in run.groups if STEP in group]
    counts += map(as_number, values_of(run.common.get("optimizer"), "common_step"))
    return max(counts, default=run.common.get("iteration"))


def training_state(
    weights: Mapping[str, Tensor],
    states: Mapping[str, States],
    run: RunSettings,
    left_out: Sequence[str],
) -> TrainingState:
    parameters, step, unsure = [], _optimizer_step(run), []
    groups = [_torch_settings(group, run) for group in run.groups] if states else []
    for key, weight in weights.items():
        parameter = Parameter(key, {WEIGHT: weight}, model_dtype=run.model_dtype or weight.dtype)
        if BUFFERS.search(key):
            parameter.role, parameter.model_dtype = "buffer", None
        elif own := states.get(key):
            parameter.states |= {WEIGHT if s == MASTER else s: tensor for s, tensor in own.items()}
            parameter.group, *others = _groups_of(key, weight, run) or [0]
            parameter.scalars = {STEP: step}
            unsure += [key] if any(groups[n] != groups[parameter.group] for n in others) else []
        elif states:
            parameter.role = "frozen"
        parameters.append(parameter)
    iteration = run.common.get("iteration")
    state = TrainingState(
        parameters,
        groups=groups,
        step=iteration if type(iteration) is int else None,
        samples=run.saved.get("consumed_train_samples"),
        arguments=run.saved if run.arguments["num_layers"] else None,
        naming="megatron",
        native=run,
        left_out=list(left_out),
    )
    if "opt_param_scheduler" in run.common:
        state.left_out.append(SCHEDULE)
    if state.arguments is None:
        state.warnings.append("it has no settings of its model, to check a --model against")
    if unsure:
        state.no_groups = (
            "the run has groups of settings whose members Megatron does not save, so those of "
            f"{name_some(unsure)} are not known; --format megatron and --format hf still work"
        )
    return state
