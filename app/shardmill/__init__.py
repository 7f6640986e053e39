"""shardmill: checkpoint conversion, tokenizing and data loading for large-model training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill_workers import __version__

if TYPE_CHECKING:
    from shardmill.client.clients import AsyncClient, Client
    from shardmill.client.errors import APIError, DaemonUnreachableError
    from shardmill.jobs.models import Job, JobPage, JobSummary
    from shardmill.loader import IndexedDataset
    from shardmill_workers.analysis.request import AnalyzeRequest
    from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
    from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest
    from shardmill_workers.errors import ShardmillError

__all__ = [
    "APIError",
    "AnalyzeRequest",
    "AsyncClient",
    "Client",
    "ConvertRequest",
    "DaemonUnreachableError",
    "IndexedDataset",
    "InspectRequest",
    "Job",
    "JobPage",
    "JobSummary",
    "MergeRequest",
    "PreprocessRequest",
    "ShardmillError",
    "VerifyRequest",
    "__version__",
]

_HOMES = (
    "shardmill_workers.errors",
    "shardmill_workers.kinds",
    "shardmill.jobs.models",
    "shardmill.client.errors",
    "shardmill.client.clients",
    "shardmill.loader",
)

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        """Import on first use: commands and the loader never pay for httpx and pydantic."""
        if name in __all__:
            for module in map(import_module, _HOMES):
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
