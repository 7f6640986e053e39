"""Counts what a job's tasks move. A result's `stats` cover only the attempt that reached it."""

from collections import Counter
from typing import Self

from shardmill_workers.engines.base import Call, Engine, OnProgress, Report, SharedData


class MeteredEngine(Engine):
    """A view of an engine that is running already."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.spans_machines = engine.spans_machines
        self.traffic: Counter[str] = Counter()

    @property
    def workers(self) -> int:  # type: ignore[override]
        return self._engine.workers

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        report = await self._engine.run(call, on_progress)
        self.traffic.update(report.traffic)
        return report

    def forget(self, shared: SharedData) -> None:
        self._engine.forget(shared)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass
