"""The request that the Python function makes. Its objects are lent, so no daemon takes it."""

from dataclasses import dataclass
from typing import ClassVar

from shardmill_workers.analysis import lending
from shardmill_workers.analysis.map_style import MapStyleSamples
from shardmill_workers.analysis.planner import plan_analysis, plan_for_samples
from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Plan


@dataclass(frozen=True, kw_only=True)
class DirectRequest(AnalyzeRequest):
    loan: str | None
    batch_size: int

    async def plan(self) -> Plan:
        return await plan_analysis(self, self.loan, self.batch_size)


@dataclass(frozen=True, kw_only=True)
class MapStyleRequest(DirectRequest):
    """`source` is only a name for the dataset."""

    location_fields: ClassVar[tuple[str, ...]] = ("destination",)

    loan: str

    async def plan(self) -> Plan:
        count = len(lending.borrow(self.loan).dataset)
        if not count:
            raise ShardmillError(f"the {self.source} is empty: it has no samples to analyze")
        description = {
            "dataset": {
                "name": self.source,
                "fingerprint": None,
                "sequences": count,
                "tokens": None,
            },
            "samples": {"numbering": "items", "seq_len": None, "count": count},
        }
        samples = MapStyleSamples(count, self.loan, self.batch_size)
        return await plan_for_samples(self, samples, description, [], self.loan, self.batch_size)
