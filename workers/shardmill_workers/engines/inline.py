"""Runs tasks in the calling process, where starting workers would cost more than it gains."""

import pickle
from typing import Any, Self

from shardmill_workers.engines.base import Call, Engine, OnProgress, Report, SharedData
from shardmill_workers.engines.execution import execute


class InlineEngine(Engine):
    """Tasks share the caller's event loop. Their data is pickled all the same, as on any engine."""

    def __init__(self, workers: int = 2) -> None:
        self.workers = workers
        self._phases: dict[str, Any] = {}

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        if (key := call.shared.key) not in self._phases:
            self._phases[key] = pickle.loads(call.shared.pickled)
        outcome = await execute(self._phases[key], call.payload, call.roots, on_progress)
        if isinstance(outcome, Exception):
            raise outcome
        report: Report = pickle.loads(pickle.dumps(outcome))
        return report

    def forget(self, shared: SharedData) -> None:
        self._phases.pop(shared.key, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass
