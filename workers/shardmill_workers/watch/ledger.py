"""What a watch knows of each step. A daemon stores it, so a new field needs a default."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from shardmill_workers.checkpoint.containers.folder import blame_file

StepState = Literal[
    "waiting", "converting", "converted", "removed", "damaged", "gone", "failed", "cancelled"
]
MOST_SHOWN = 200
_MOST_WARNINGS = 20


@dataclass
class Step:
    number: int
    source: str
    state: StepState = "waiting"
    detail: str | None = None
    job: str | None = None
    save: str | None = None
    """Identifies the save that was last given to a job."""
    saved_at: float = 0.0
    listing: str | None = None
    """The source's files, as they were then."""
    era: int = 0
    """How many roll-backs came before it. Outputs age by this first, and then by their number."""
    is_era_doubtful: bool = False
    """The era began with a lower step that was new: a roll-back, or a copy that came late."""
    has_output: bool = False
    retries: int = 0
    order: dict[str, Any] | None = None
    """The job's key and fields, stored before it is queued, so that it is queued only once."""

    def report_gone(self) -> None:
        self.state = "gone"
        self.detail = f"{self.source} was removed or replaced before it was converted"

    def shown(self) -> dict[str, Any]:
        names = ("state", "source", "job", "detail")
        return {"step": self.number, **{name: getattr(self, name) for name in names}}


@dataclass
class Ledger:
    steps: dict[int, Step] = field(default_factory=dict)
    era: int = 0
    is_era_doubtful: bool = False
    converted: int = 0
    done_before: list[tuple[int, float]] = field(default_factory=list)
    """An earlier watch has converted and removed what lies below such a step and time."""
    done_at: float = 0.0
    """When it wrote its last output."""
    faults: list[str] = field(default_factory=list)
    """What went wrong in the latest look."""

    def stored(self) -> dict[str, Any]:
        return {**vars(self), "steps": [dict(vars(step)) for step in self.steps.values()]}

    @classmethod
    def restored(cls, stored: dict[str, Any] | None) -> "Ledger":
        if stored is None:
            return cls()
        with blame_file("the watch's stored state", "shardmill writes it"):
            steps = [Step(**step) for step in stored["steps"]]
            return cls(**{**stored, "steps": {step.number: step for step in steps}})

    @property
    def current(self) -> Step | None:
        return next((step for step in self.steps.values() if step.state == "converting"), None)

    def shown(self) -> list[dict[str, Any]]:
        return [step.shown() for step in self.in_order()[-MOST_SHOWN:]]

    def in_order(self) -> list[Step]:
        return [self.steps[number] for number in sorted(self.steps)]

    def with_output(self) -> list[Step]:
        """The oldest first."""
        return sorted((s for s in self.in_order() if s.has_output), key=lambda step: step.era)

    def was_done(self, number: int, saved_at: float) -> bool:
        return any(number < step and saved_at <= time for step, time in self.done_before)

    def outdated(self, keep: int) -> list[Step]:
        """While it is in doubt which outputs are the newest, those of both readings stay."""
        outputs = self.with_output()
        is_doubtful = bool(outputs) and outputs[-1].is_era_doubtful
        highest = sorted(step.number for step in outputs)[-keep:] if is_doubtful else []
        return [step for step in outputs[:-keep] if step.number not in highest]

    def counts(self) -> dict[str, int]:
        return dict(Counter(step.state for step in self.steps.values()))

    def warnings(self) -> list[str]:
        faulty = [step for step in self.in_order() if step.detail and step.state != "waiting"]
        of_steps = [f"step {step.number}: {step.detail}" for step in faulty]
        return [*self.faults[:_MOST_WARNINGS], *of_steps[-_MOST_WARNINGS:]]
