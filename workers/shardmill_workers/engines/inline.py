"""Runs tasks in the calling process, where starting workers would cost more than it gains."""

import pickle
from typing import Self

from shardmill_workers.engines.base import Call, Engine, OnProgress, Report, SharedData
from shardmill_workers.engines.execution import execute


class InlineEngine(Engine):
    """Tasks share the caller's event loop. Their data is pickled all the same, as on any engine."""

    def __init__(self, workers: int = 2) -> None:
        self.workers = workers

    async def run(self, call: Call, on_progress: OnProgress) -> Report:
        phase = pickle.loads(call.shared.pickled)
        outcome = await execute(phase, call.payload, call.roots, on_progress)
        if isinstance(outcome, Exception):
            raise outcome
        report: Report = pickle.loads(pickle.dumps(outcome))
        return report

    def forget(self, shared: SharedData) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass
