"""A plan with no tasks, for a job whose answer the metadata gave."""

from dataclasses import dataclass
from typing import Any

from shardmill_workers.pipeline.plan import Plan, Run


@dataclass(frozen=True, kw_only=True)
class FinishedPlan(Plan):
    result: dict[str, Any]

    async def execute(self, run: Run) -> dict[str, Any]:
        return self.result
