"""The request of a watch. It has no plan of its own: it queues conversions."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import option
from shardmill_workers.step_field import has_step, with_step

LEAST_INTERVAL, MOST_INTERVAL = 0.05, 86_400


@dataclass(frozen=True, kw_only=True)
class WatchRequest(ConvertRequest):
    """Convert each checkpoint of a run once it is whole, until cancelled."""

    planner_modules: ClassVar[tuple[str, ...]] = (
        *ConvertRequest.planner_modules,
        "shardmill_workers.watch.probe",
    )

    kind: Literal["watch"] = "watch"  # type: ignore[assignment]
    source: str = option(
        "The folder that the run saves into: a path or a URL.", examples=["runs/gpt2/checkpoints"]
    )
    destination: str = option(
        "The folder to write for each step, with `{step}` in it.", examples=["eval/step-{step}"]
    )
    keep: int | None = option("Remove this watch's own outputs, except so many newest.", None)
    every: int = option("Convert only the steps that are multiples of this.", 1)
    interval: float = option("Seconds between looks at the run.", 10.0)

    # Fields of a single conversion, which a watch does not take.
    tag: ClassVar[None] = None  # type: ignore[misc]
    dry_run: ClassVar[bool] = False  # type: ignore[misc]
    watch: ClassVar[None] = None  # type: ignore[misc]
    expected_step: ClassVar[None] = None  # type: ignore[misc]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not has_step(self.destination):
            raise UsageError(
                "a watch's destination needs {step} in it, as in 'eval/step-{step}'", "destination"
            )
        for field in ("keep", "every"):
            if (count := getattr(self, field)) is not None and count < 1:
                raise UsageError(f"--{field} must be at least 1", field)
        if not LEAST_INTERVAL <= self.interval <= MOST_INTERVAL:
            raise UsageError(
                f"--interval must be between {LEAST_INTERVAL} and {MOST_INTERVAL:,} seconds",
                "interval",
            )

    def reserved_location(self) -> str:
        return self.destination

    def conversion(self, step: int, **changes: Any) -> ConvertRequest:
        shared = {f.name: getattr(self, f.name) for f in fields(ConvertRequest) if f.name != "kind"}
        shared["destination"] = with_step(self.destination, step)
        return ConvertRequest(**shared | changes)
