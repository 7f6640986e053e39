"""The requests of the checkpoint jobs."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from shardmill_workers.errors import UsageError
from shardmill_workers.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmill_workers.pipeline.request import DRY_RUN, JobRequest, option
from shardmill_workers.sizes import parse_size
from shardmill_workers.step_field import has_step

Format = Literal["universal", "zero", "dcp", "verl", "megatron", "hf", "safetensors", "torch"]
WeightType = Literal["fp32", "bf16", "fp16"]

MOST_RANKS = 65_536
WEIGHT_FORMATS = ("hf", "safetensors", "torch")
_JOBS = "shardmill_workers.checkpoint.jobs"
_WEIGHT_TYPES = {"fp32": FLOAT32, "bf16": BFLOAT16, "fp16": FLOAT16}
_PURPOSES = {
    "universal": "Resume in DeepSpeed, at any parallel size.",
    "zero": "Resume in DeepSpeed on `dp` ranks, with an unchanged script.",
    "dcp": "Resume under FSDP, on any number of ranks.",
    "verl": "Resume in verl on `dp` ranks.",
    "megatron": "Resume or fine-tune in Megatron, at any parallel size.",
    "hf": "Publish: the folder that `save_pretrained` would write.",
    "safetensors": "The weights alone, under the checkpoint's own names.",
    "torch": "The same, as `pytorch_model.bin`.",
}
_TOKENIZER = "Of a dataset that has no record: its tokenizer."
_FORMATS_WITH_RANKS = ("zero", "verl")
_FORMATS_OF_OPTION = {
    "dp": _FORMATS_WITH_RANKS,
    "stage": ("zero", "universal"),
    "set_latest": ("zero",),
    "bare": ("universal",),
    "allow_loader_faults": ("universal",),
    "dtype": WEIGHT_FORMATS,
    "max_shard_size": WEIGHT_FORMATS,
    "trainable_only": WEIGHT_FORMATS,
    "merge_lora": WEIGHT_FORMATS,
    "strip_prefix": (*WEIGHT_FORMATS, "dcp", "megatron"),
    "bundle": (*WEIGHT_FORMATS, "universal", "zero", "dcp", "verl"),
    "lr": ("megatron",),
    "min_lr": ("megatron",),
    "ep": ("megatron",),
}


def _of_some_formats(name: str, description: str, default: Any, **extra: Any) -> Any:
    extra["x-only-with"] = {"format": list(_FORMATS_OF_OPTION[name])}
    return option(description, default, json_schema_extra=extra)


def _set_by_watch(description: str) -> Any:
    return option(f"Set by a watch. {description}", None, json_schema_extra={"x-hidden": True})


@dataclass(frozen=True, kw_only=True)
class CheckpointRequest(JobRequest):
    location_fields: ClassVar[tuple[str, ...]] = ("source", "tp_patterns")

    source: str = option(
        "A checkpoint, or a run's folder above it: a path or an s3://, az://, gs:// or hf:// URL.",
        examples=["runs/gpt2/checkpoints"],
    )
    tag: str | None = option(
        "The folder below the source to read instead of the latest, or `newest-complete`.", None
    )
    model_key: str | None = option("Which model to read, if the checkpoint has several.", None)
    tp_patterns: str | None = option(
        "A JSON file that says how tensor-parallel slices join, if the checkpoint does not.", None
    )


@dataclass(frozen=True, kw_only=True)
class ConvertRequest(CheckpointRequest):
    """Convert a training checkpoint."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "destination", "tp_patterns")
    hub_fields: ClassVar[tuple[str, ...]] = ("model",)
    planner: ClassVar[str] = f"{_JOBS}.convert:plan_conversion"
    planner_modules: ClassVar[tuple[str, ...]] = (f"{_JOBS}.convert",)

    kind: Literal["convert"] = "convert"
    destination: str = option(
        "The folder to write. `{step}` stands for the checkpoint's step.",
        examples=["runs/gpt2/checkpoints/universal"],
    )
    format: Format = option(
        "What to write.", "universal", json_schema_extra={"x-choices": _PURPOSES}
    )
    dp: int | None = _of_some_formats(
        "dp",
        "The number of data-parallel ranks.",
        None,
        **{"x-required-with": {"format": list(_FORMATS_WITH_RANKS)}},
    )
    stage: int | None = _of_some_formats(
        "stage", "The new run's ZeRO stage, if not the source's (or 2).", None
    )
    dtype: WeightType | None = _of_some_formats("dtype", "The weights' type (fp32).", None)
    max_shard_size: str | None = _of_some_formats("max_shard_size", "The largest file (5GB).", None)
    trainable_only: bool = _of_some_formats(
        "trainable_only", "Leave out frozen weights; a LoRA run gives an adapter.", False
    )
    strip_prefix: str | None = _of_some_formats("strip_prefix", "Cut this from the names.", None)
    merge_lora: bool = _of_some_formats("merge_lora", "Add a LoRA adapter into its base.", False)
    model: str | None = option(
        "A model's folder or name on the hub, for the config and tokenizer if the source has none.",
        None,
    )
    lr: float | None = _of_some_formats("lr", "The new run's --lr, if not the source's.", None)
    min_lr: float | None = _of_some_formats("min_lr", "Its --min-lr, if not the source's.", None)
    ep: int | None = _of_some_formats("ep", "Its expert-parallel size, if not the source's.", None)
    bare: bool = _of_some_formats(
        "bare", "Write the flat tensors that old stage-3 loaders need.", False
    )
    allow_loader_faults: bool = _of_some_formats(
        "allow_loader_faults", "Write it even if DeepSpeed's loader will resume wrongly.", False
    )
    set_latest: bool = _of_some_formats(
        "set_latest", "Point an existing `latest` at the output.", False
    )
    bundle: bool = _of_some_formats(
        "bundle", "Bring the framework's own files along, in its folder layout.", False
    )
    if_needed: bool = option("Succeed at once if the source fits or the output exists.", False)
    overwrite: bool = option("Replace an earlier output in the destination.", False)
    dry_run: bool = option(DRY_RUN, False)
    watch: str | None = _set_by_watch("Goes into the record, where the watch looks for it.")
    expected_step: int | None = _set_by_watch("Fail if the source is now of another step.")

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
        if self.format in _FORMATS_WITH_RANKS and self.dp is None:
            raise UsageError(
                f"--format {self.format} needs --dp, the number of data-parallel ranks", "dp"
            )
        for field, count in (("dp", self.dp), ("ep", self.ep)):
            if count is not None and not 1 <= count <= MOST_RANKS:
                raise UsageError(f"--{field} must be between 1 and {MOST_RANKS:,}", field)
        for field, rate in (("lr", self.lr), ("min_lr", self.min_lr)):
            if rate is not None and not 0 <= rate < math.inf:
                raise UsageError(f"--{field.replace('_', '-')} must not be negative", field)
        if self.lr is not None and (self.min_lr or 0) > self.lr:
            raise UsageError("--min-lr must not be above --lr", "min_lr")
        if self.merge_lora and self.trainable_only:
            raise UsageError("--merge-lora gives a whole model, not --trainable-only", "merge_lora")
        if self.stage not in (None, 1, 2, 3):
            raise UsageError("--stage must be 1, 2 or 3", "stage")
        if self.max_shard_size is not None:
            parse_size(self.max_shard_size, "max_shard_size")

    @property
    def weight_type(self) -> DType | None:
        return _WEIGHT_TYPES[self.dtype] if self.dtype else None

    def output_location(self) -> str:
        return self.destination

    def reserved_location(self) -> str | None:
        return None if has_step(self.destination) else self.destination


@dataclass(frozen=True, kw_only=True)
class InspectRequest(CheckpointRequest):
    """Describe a checkpoint or a dataset, from its metadata."""

    planner: ClassVar[str] = "shardmill_workers.examining:plan_inspection"
    hub_fields: ClassVar[tuple[str, ...]] = ("tokenizer",)

    kind: Literal["inspect"] = "inspect"
    tensors: bool = option("List every tensor.", False)
    show: int = option("Of a dataset: decode this many documents.", 0)
    tokenizer: str | None = option(_TOKENIZER, None)


@dataclass(frozen=True, kw_only=True)
class VerifyRequest(CheckpointRequest):
    """Read a whole checkpoint or dataset for damage, or compare two checkpoints."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "converted", "tp_patterns")
    planner: ClassVar[str] = "shardmill_workers.examining:plan_verification"
    hub_fields: ClassVar[tuple[str, ...]] = ("tokenizer",)

    kind: Literal["verify"] = "verify"
    converted: str | None = option("A checkpoint of any format, to compare with the source.", None)
    atol: float = option("Let values differ by this much.", 0.0)
    rtol: float = option("Let values also differ by this share of the source's.", 0.0)
    tokenizer: str | None = option(_TOKENIZER, None)

    def __post_init__(self) -> None:
        for field in ("atol", "rtol"):
            if not 0 <= getattr(self, field) < math.inf:
                raise UsageError(f"--{field} must be a number that is not negative", field)
            if getattr(self, field) and self.converted is None:
                raise UsageError(f"--{field} needs a second checkpoint to compare with", field)
