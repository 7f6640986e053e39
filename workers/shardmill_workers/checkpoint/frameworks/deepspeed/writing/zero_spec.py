"""What the new run will expect, and the refusal of what cannot be written correctly."""

from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.checkpoint.frameworks.deepspeed import zero_partitions
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint, Group, Layout
from shardmill_workers.checkpoint.frameworks.deepspeed.ds_config import Config
from shardmill_workers.checkpoint.frameworks.deepspeed.reading import experts, flat, stage3
from shardmill_workers.checkpoint.requests import MOST_RANKS
from shardmill_workers.errors import UnsupportedError


@dataclass
class ZeroSpec:
    layout: Layout
    stage: int
    dp: int
    config: Config
    saved_config: Any
    """`ds_config`, as the files will hold it."""
    ds_version: Any
    data_first: bool
    warnings: list[str] = field(default_factory=list)

    def holders(self, ep: int) -> list[range]:
        """For each expert-parallel rank: the data-parallel ranks that share its partitions."""
        return zero_partitions.expert_ranks(self.dp, ep, self.data_first)

    def place(self, ep: int, rank: int) -> tuple[int, int]:
        """A rank's expert-parallel rank, and its position among those that share that."""
        return divmod(rank, self.dp // ep) if self.data_first else (rank % ep, rank // ep)


def _layout(checkpoint: Checkpoint, stage: int) -> Layout:
    config, extras = checkpoint.config, checkpoint.shards[0].optimizer.extras
    if stage == 3:
        return "stage3"
    if stage == checkpoint.stage and checkpoint.layout != "universal":
        return checkpoint.layout
    is_unchanged = stage == checkpoint.stage
    if "zero_stage" not in extras if is_unchanged else config.uses_bf16_optimizer(stage):
        return "bf16"
    return (
        "elastic"
        if checkpoint.layout == "elastic" or config.zero_flag("elastic_checkpoint")
        else "flat"
    )


def _groups(checkpoint: Checkpoint) -> list[Group]:
    return [group for shard in checkpoint.shards for group in shard.optimizer.groups]


def _unsupported_reason(checkpoint: Checkpoint, dp: int, stage: int) -> str | None:
    has_experts = bool(checkpoint.metadata.get("num_experts")) or checkpoint.ep > 1
    lacks_settings = any("lr" not in group for group in checkpoint.shards[0].optimizer.settings)
    if checkpoint.is_unordered:
        return (
            "that needs the order in which the new run's optimizer has its parameters, which this "
            "checkpoint does not settle; use --format universal, which DeepSpeed loads by name"
        )
    if checkpoint.layout == "universal" and (
        checkpoint.is_pipeline or checkpoint.tp > 1 or has_experts
    ):
        return (
            "a universal checkpoint no longer says what each tensor-parallel, pipeline or "
            "expert-parallel rank held; reshard the original checkpoint"
        )
    if stage == 0 and checkpoint.layout != "bf16":
        return "stage 0 loads on any number of ranks as it is; give --stage 1, 2 or 3 to shard it"
    if checkpoint.config.count("zero_optimization", "mics_shard_size"):
        return "resharding a MiCS run is not supported; use --format universal"
    if checkpoint.is_pipeline and checkpoint.absent:
        return "the pipeline's layer files, which DeepSpeed will load, are missing"
    if checkpoint.is_pipeline and stage > 1:
        return f"DeepSpeed runs a pipeline only under stage 1, not stage {stage}"
    if has_experts and (stage == 3) != (checkpoint.stage == 3):
        kind = "AutoEP" if experts.autoep_layers(checkpoint.metadata) else "DeepSpeed's MoE layer"
        return f"experts ({kind}) cannot move between stage 3 and the other stages"
    if lacks_settings and _layout(checkpoint, stage) != "elastic":
        return "an elastic checkpoint has no group settings, which that stage loads; keep its stage"
    if any(dp % len(group.variants) for group in _groups(checkpoint)):
        return f"--dp must be a multiple of the expert-parallel size, {checkpoint.ep}"
    if dp * len(checkpoint.shards) > MOST_RANKS:
        return f"there would be more than {MOST_RANKS:,} ranks"
    return None


def _is_data_first(checkpoint: Checkpoint) -> bool:
    extras = checkpoint.shards[0].optimizer.extras
    for place in extras.get(stage3.PARTITION_GROUPS_KEY) or ():
        if 1 < len(ranks := place["partition_ranks"]) < checkpoint.dp:
            return bool(ranks[1] - ranks[0] == 1)
    return flat.uses(flat.DATA_FIRST_KEY, checkpoint.config, extras)


def choose_spec(checkpoint: Checkpoint, dp: int, stage: int | None) -> ZeroSpec:
    stage = stage or checkpoint.stage
    if unsupported_reason := _unsupported_reason(checkpoint, dp, stage):
        raise UnsupportedError(
            f"cannot write a ZeRO checkpoint for {dp} ranks: {unsupported_reason}"
        )
    config, saved = checkpoint.config, checkpoint.metadata.get("ds_config")
    if config.is_known and stage != checkpoint.stage:
        zero = config.get("zero_optimization")
        saved = {
            **config.values,
            "zero_optimization": {**(zero if isinstance(zero, dict) else {}), "stage": stage},
        }
    version, data_first = checkpoint.metadata.get("ds_version"), _is_data_first(checkpoint)
    spec = ZeroSpec(_layout(checkpoint, stage), stage, dp, config, saved, version, data_first)
    if not config.is_known:
        is_shuffled = flat.uses(flat.ROUND_ROBIN_KEY, config, checkpoint.shards[0].optimizer.extras)
        assumed = f"round_robin_gradients is {'on' if is_shuffled else 'off'}"
        spec.warnings.append(
            "the checkpoint holds only the path of its ds_config, so the output assumes that "
            f"{'sub_group_size is the default' if stage == 3 else assumed} in the new run"
        )
    return spec
