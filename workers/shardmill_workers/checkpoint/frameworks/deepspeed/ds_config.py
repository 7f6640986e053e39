"""The settings of a run's `ds_config` that decide how its state is laid out."""

from contextlib import suppress
from typing import Any

from shardmill_workers.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from shardmill_workers.formats.inert import same

DEFAULT_SUB_GROUP_SIZE = 10**9
_TRUE_WORDS = ("true", "yes", "on", "1", "t", "y")

# Ranks may log and swap to places of their own.
_PER_RANK_KEYS = frozenset(
    ("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "comms_logger", "nebula")
) | {"nvme_path", "local_rank", "rank"}


class Config:
    """A run that was given its config as a path saves only the path; `is_known` is then false."""

    def __init__(self, saved: Any) -> None:
        self.is_known = isinstance(saved, dict)
        self.values: dict[str, Any] = saved if isinstance(saved, dict) else {}

    def get(self, *keys: str) -> Any:
        value: Any = self.values
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def zero(self, *keys: str) -> Any:
        return self.get("zero_optimization", *keys)

    def flag(self, *keys: str) -> bool:
        """DeepSpeed takes words for booleans, and saves them as they were written."""
        value = self.get(*keys)
        return value.lower() in _TRUE_WORDS if isinstance(value, str) else value == 1

    def zero_flag(self, key: str) -> bool:
        return self.flag("zero_optimization", key)

    def count(self, *keys: str) -> int | None:
        value = self.get(*keys)
        with suppress(ValueError):
            value = float(value) if isinstance(value, str) else value
        return int(value) if type(value) in (int, float) and 0 <= value < 1 << 63 else None

    @property
    def sub_group_size(self) -> int:
        size = self.count("zero_optimization", "sub_group_size")
        return DEFAULT_SUB_GROUP_SIZE if size is None else size

    @property
    def model_dtype(self) -> DType:
        if self.flag("bf16", "enabled") or self.flag("bfloat16", "enabled"):
            return BFLOAT16
        return FLOAT16 if self.flag("fp16", "enabled") else FLOAT32

    @property
    def decouples_decay(self) -> bool | None:
        """None unless it names an Adam. Its "Adam" is AdamW too, unless told otherwise."""
        name, given = str(self.get("optimizer", "type")).lower(), self.get("optimizer", "params")
        is_told = isinstance(given, dict) and not given.get("adam_w_mode", True)
        return {"adamw": True, "adam": not is_told}.get(name)

    @property
    def offloads_to_nvme(self) -> bool:
        return bool(self.zero("offload_optimizer", "device") == "nvme")

    def uses_bf16_optimizer(self, stage: int) -> bool:
        offloads = self.zero("offload_optimizer", "device") == "cpu" or self.zero_flag(
            "cpu_offload"
        )
        is_bf16 = self.model_dtype == BFLOAT16
        wide_gradients = self.get("data_types", "grad_accum_dtype") == "fp32"
        return bool(stage == 1 and is_bf16 and wide_gradients and not offloads)


def first_difference(first: Any, second: Any, path: str) -> str | None:
    """Name a setting in which two configs differ."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return None if same(first, second) else f"{path} ({first!r:.60} and {second!r:.60})"
    differences = (
        first_difference(first.get(key), second.get(key), f"{path}.{key}")
        for key in {**first, **second}
        if key not in _PER_RANK_KEYS
    )
    return next(filter(None, differences), None)
