"""The link between a running job and whoever started it."""

import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.pipeline.progress import Progress

JobResult = dict[str, Any]


async def _always_owner() -> bool:
    return True


async def _tell_nobody(_result: JobResult) -> None:
    pass


@dataclass
class JobControl:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Stays the same when a daemon takes an interrupted job up again."""
    priority: int = 0
    roots: tuple[str, ...] | None = None
    is_owner: Callable[[], Awaitable[bool]] = _always_owner
    """Asked before committing, and before removing what a failed attempt wrote."""
    keep_partial: bool = False
    """Set this before cancelling the job's asyncio task to leave the job resumable."""
    progress: Progress = field(default_factory=Progress)
    warnings: list[str] = field(default_factory=list)
    phases: list[dict[str, Any]] = field(default_factory=list)
    """The name and seconds of each finished phase."""
    traffic: Counter[str] = field(default_factory=Counter)
    """What this attempt's finished tasks have moved."""
    attempt: int = 1
    """Grows each time that the job is taken up again. A later attempt displaces an earlier one."""
    asked_at: float | None = None
    """When a queued job was submitted. It replaces no output that was written since."""
    on_committed: Callable[[JobResult], Awaitable[None]] = _tell_nobody
    """Must store the result: it is called once the output is whole, just before the last trace
    from which another attempt could tell that. `discard_job` removes that trace after a crash."""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
