"""Where DeepSpeed's universal loader (as of 0.20.3) mishandles a correct checkpoint."""

from collections.abc import Iterator

from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import experts, flat
from shardmill_workers.checkpoint.state import STEP, WEIGHT, TrainingState, plain_settings
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.inert import same

_ADAM = {WEIGHT, "exp_avg", "exp_avg_sq"}
_PLAUSIBLE_GROWTH = 4
_WRONG_EXPERTS = "silently loads the wrong experts into an MoE layer under expert parallelism"


def _fewest_idle_ranks(checkpoint: Checkpoint) -> int | None:
    """The smallest likely number of ranks at which one would hold only padding."""
    groups = (group for shard in checkpoint.shards for group in shard.optimizer.groups)
    sizes = {sum(parameter.numel for parameter in group.parameters) for group in groups}
    for ranks in range(2, _PLAUSIBLE_GROWTH * checkpoint.dp + 1):
        if any((ranks - 1) * 2 * -(-size // (2 * ranks)) >= size for size in sizes):
            return ranks
    return None


def _silent_faults(checkpoint: Checkpoint, model: TrainingState, stage: int) -> Iterator[str]:
    optimizer = checkpoint.shards[0].optimizer
    settings = [{**plain_settings(group), "name": None, "moe": None} for group in model.groups]
    if frozen := model.named("frozen"):
        yield f"never restores frozen parameters ({name_some(frozen, 3)})"
    if stage == 3 and not all(same(settings[0], other) for other in settings[1:]):
        yield "gives every parameter group the first one's learning rate and decay under stage 3"
    if stage < 3 and flat.uses(flat.ROUND_ROBIN_KEY, checkpoint.config, optimizer.extras):
        yield "scrambles the parameters if the new run has round_robin_gradients on, as this had"
    if checkpoint.ep > 1 and _has_moe_layer(model):
        yield _WRONG_EXPERTS
    if others := sorted({key for p in model.parameters for key in p.scalars if key != STEP}):
        yield f"does not restore the optimizer's {name_some(others)}"
    for shard in checkpoint.shards[1:]:
        own = [plain_settings(group) for group in shard.optimizer.settings]
        if not same(own, [plain_settings(group) for group in model.groups[: len(own)]]):
            yield "gives every pipeline stage the first one's group settings, which differ here"
            break


def _has_moe_layer(model: TrainingState) -> bool:
    return any(map(experts.EXPERT_NAME.fullmatch, model.named("trained")))


def _other_faults(checkpoint: Checkpoint, model: TrainingState, stage: int) -> Iterator[str]:
    """Those that stop the new run, or that it meets only if its settings change."""
    trained = [parameter for parameter in model.parameters if parameter.role == "trained"]
    if stage < 3 and (ranks := _fewest_idle_ranks(checkpoint)):
        yield f"raises IndexError if a rank holds only padding, as one would among {ranks} ranks"
    if checkpoint.ep == 1 and _has_moe_layer(model):
        yield _WRONG_EXPERTS
    if stage == 3 and any(parameter.states.keys() != _ADAM for parameter in trained):
        yield "asks for Adam's states (exp_avg.pt) under stage 3, which this checkpoint lacks"
    if stage < 3 and any(group.get("use_muon") for group in model.groups):
        yield "fails on Muon's momentum under stages 1 and 2, with a size mismatch"


def check_loader(checkpoint: Checkpoint, model: TrainingState, allows_faults: bool) -> list[str]:
    """Refuse what the loader would silently get wrong, and return warnings for the rest."""
    stage = checkpoint.next_stage or checkpoint.stage
    silent = list(_silent_faults(checkpoint, model, stage))
    if silent and not allows_faults:
        way = "--format zero --dp N, which avoids that loader"
        if checkpoint.is_unordered:
            way = "another --stage, if one has no such fault"
        raise UnsupportedError(
            f"DeepSpeed's universal loader would resume wrongly: it {'; it '.join(silent)}. Use "
            f"{way}, or --allow-loader-faults"
        )
    remedy = "" if checkpoint.is_unordered else "; --format zero --dp N avoids that loader"
    return [
        f"DeepSpeed's universal loader {fault}{remedy}"
        for fault in (*silent, *_other_faults(checkpoint, model, stage))
    ]
