"""Where DeepSpeed's universal loader (as of 0.20.3) mishandles a correct checkpoint."""

from collections.abc import Iterator

from shardmill_workers.checkpoint.description import STEP, WEIGHT, Checkpoint, plain_settings
from shardmill_workers.checkpoint.folder import name_some
from shardmill_workers.checkpoint.layouts import experts, flat
from shardmill_workers.checkpoint.merging import Model
from shardmill_workers.formats.inert import same

_ADAM = {WEIGHT, "exp_avg", "exp_avg_sq"}
_PLAUSIBLE_GROWTH = 4


def _fewest_idle_ranks(checkpoint: Checkpoint) -> int | None:
    """The smallest likely number of ranks at which one would hold only padding."""
    groups = (group for shard in checkpoint.shards for group in shard.optimizer.groups)
    sizes = {sum(parameter.numel for parameter in group.parameters) for group in groups}
    for ranks in range(2, _PLAUSIBLE_GROWTH * checkpoint.dp + 1):
        if any((ranks - 1) * 2 * -(-size // (2 * ranks)) >= size for size in sizes):
            return ranks
    return None


def _faults(checkpoint: Checkpoint, model: Model) -> Iterator[str]:
    optimizer = checkpoint.shards[0].optimizer
    trained = [parameter for parameter in model.parameters if parameter.role == "trained"]
    settings = [{**plain_settings(group), "name": None, "moe": None} for group in model.settings]
    if frozen := model.named("frozen"):
        yield f"never restores frozen parameters ({name_some(frozen, 3)})"
    if checkpoint.stage == 3 and not all(same(settings[0], other) for other in settings[1:]):
        yield "gives every parameter group the first one's learning rate and decay under stage 3"
    if flat.uses(flat.ROUND_ROBIN_KEY, checkpoint.config, optimizer.extras):
        yield "scrambles the parameters if the new run has round_robin_gradients on, as this had"
    if checkpoint.stage < 3 and (ranks := _fewest_idle_ranks(checkpoint)):
        yield f"raises IndexError if a rank holds only padding, as one would among {ranks} ranks"
    if any(experts.EXPERT_NAME.fullmatch(parameter.name) for parameter in trained):
        yield "silently loads the wrong experts into an MoE layer under expert parallelism"
    if checkpoint.is_pipeline and model.named("buffer"):
        yield "may silently leave a pipeline's buffers as they were initialized"
    if checkpoint.stage == 3 and any(parameter.states.keys() != _ADAM for parameter in trained):
        yield "asks for Adam's states (exp_avg.pt) under stage 3, which this checkpoint lacks"
    if checkpoint.stage < 3 and any(group.get("use_muon") for group in model.settings):
        yield "fails on Muon's momentum under stages 1 and 2, with a size mismatch"
    if others := sorted({key for p in trained for key in p.scalars if key != STEP}):
        yield f"does not restore the optimizer's {name_some(others)}"
    for shard in checkpoint.shards[1:]:
        own = [plain_settings(group) for group in shard.optimizer.settings]
        if not same(own, [plain_settings(group) for group in model.settings[: len(own)]]):
            yield "gives every pipeline stage the first one's group settings, which differ here"
            break


def loader_warnings(checkpoint: Checkpoint, model: Model) -> Iterator[str]:
    for fault in _faults(checkpoint, model):
        yield f"DeepSpeed's universal loader {fault}; --format zero --dp N avoids that loader"
