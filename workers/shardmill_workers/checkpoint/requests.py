"""The requests of the checkpoint jobs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, get_args

from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import DRY_RUN, JobRequest, option
from shardmill_workers.sizes import parse_size

if TYPE_CHECKING:
    from shardmill_workers.pipeline.plan import Plan

Format = Literal["universal", "safetensors", "torch", "dcp", "zero"]
WeightType = Literal["fp32", "bf16", "fp16"]

MOST_RANKS = 65_536
_WEIGHTS = ("safetensors", "torch")
_FORMATS_OF_OPTION = {
    "dp": ("zero",),
    "stage": ("zero",),
    "set_latest": ("zero",),
    "bare": ("universal",),
    "allow_loader_faults": ("universal",),
    "dtype": _WEIGHTS,
    "max_shard_size": _WEIGHTS,
    "trainable_only": _WEIGHTS,
    "strip_prefix": (*_WEIGHTS, "dcp"),
    "bundle": (*_WEIGHTS, "universal", "zero"),
}


@dataclass(frozen=True, kw_only=True)
class CheckpointRequest(JobRequest):
    location_fields: ClassVar[tuple[str, ...]] = ("source", "tp_patterns")

    source: str = option(
        "A run folder (with `latest`) or a tag folder: a path or an s3://, az:// or gs:// URL.",
        examples=["runs/gpt2/checkpoints"],
    )
    tag: str | None = option(
        "The tag to read instead of the one in `latest`, or `newest-complete`.", None
    )
    tp_patterns: str | None = option(
        "A JSON file that says how tensor-parallel slices join, if the checkpoint does not.", None
    )


@dataclass(frozen=True, kw_only=True)
class ConvertRequest(CheckpointRequest):
    """Convert a DeepSpeed checkpoint."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "destination", "tp_patterns")

    planner_modules: ClassVar[tuple[str, ...]] = ("shardmill_workers.checkpoint.convert",)
    is_drop_in: ClassVar[bool] = False

    kind: Literal["convert"] = "convert"
    destination: str = option("The folder to write.", examples=["runs/gpt2/checkpoints/universal"])
    format: Format = option("What to write.", "universal")
    dp: int | None = option("zero: the number of data-parallel ranks.", None)
    stage: int | None = option("zero: the ZeRO stage, if not the source's.", None)
    dtype: WeightType | None = option("safetensors, torch: the weights' type (fp32).", None)
    max_shard_size: str | None = option("safetensors, torch: the largest file (5GB).", None)
    trainable_only: bool = option(
        "safetensors, torch: leave out frozen weights; a LoRA run gives an adapter.", False
    )
    strip_prefix: str | None = option("safetensors, torch, dcp: cut this from names.", None)
    bare: bool = option("universal: write the flat tensors that old stage-3 loaders need.", False)
    bundle: bool = option("Bring the framework's own files along, in its folder layout.", False)
    set_latest: bool = option("zero: point an existing `latest` at the output.", False)
    if_needed: bool = option("Succeed at once if the source fits or the output exists.", False)
    allow_loader_faults: bool = option(
        "universal: write it even where DeepSpeed's loader is known to resume wrongly.", False
    )
    overwrite: bool = option("Replace an earlier output in the destination.", False)
    dry_run: bool = option(DRY_RUN, False)

    def __post_init__(self) -> None:
        for field, choices in (("format", Format), ("dtype", WeightType)):
            if getattr(self, field) not in (*get_args(choices), None):
                raise UsageError(f"--{field} must be one of {', '.join(get_args(choices))}", field)
        for field, formats in _FORMATS_OF_OPTION.items():
            value = getattr(self, field)
            if value is not None and value is not False and self.format not in formats:
                raise UsageError(
                    f"--{field.replace('_', '-')} goes with --format {' or '.join(formats)}, "
                    f"not with {self.format}",
                    field,
                )
        if self.format == "zero" and self.dp is None:
            raise UsageError("--format zero needs --dp, the number of data-parallel ranks", "dp")
        if self.dp is not None and not 1 <= self.dp <= MOST_RANKS:
            raise UsageError(f"--dp must be between 1 and {MOST_RANKS:,}", "dp")
        if self.stage not in (None, 1, 2, 3):
            raise UsageError("--stage must be 1, 2 or 3", "stage")
        if self.max_shard_size is not None:
            parse_size(self.max_shard_size, "max_shard_size")

    def output_location(self) -> str:
        return self.destination

    async def plan(self) -> "Plan":
        from shardmill_workers.checkpoint.convert import plan_conversion

        return await plan_conversion(self)


@dataclass(frozen=True, kw_only=True)
class DropInRequest(ConvertRequest):
    """A conversion with the habits of DeepSpeed's scripts. It replaces only its own files."""

    is_drop_in: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class InspectRequest(CheckpointRequest):
    """Describe a checkpoint from its metadata."""

    kind: Literal["inspect"] = "inspect"
    tensors: bool = option("List every tensor.", False)

    async def plan(self) -> "Plan":
        from shardmill_workers.checkpoint.inspection import plan_inspection

        return await plan_inspection(self)


@dataclass(frozen=True, kw_only=True)
class VerifyRequest(CheckpointRequest):
    """Read a whole checkpoint for damage, NaN and infinity, or compare it with its conversion."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "converted", "tp_patterns")

    kind: Literal["verify"] = "verify"
    converted: str | None = option("A conversion of the source, to compare with it.", None)

    async def plan(self) -> "Plan":
        from shardmill_workers.checkpoint.verification import plan_verification

        return await plan_verification(self)
