"""shardmill: checkpoint conversion, tokenizing and data loading for large-model training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardmill_workers import __version__

if TYPE_CHECKING:
    from shardmill._checkpoint import Checkpoint, Tensors, open_checkpoint
    from shardmill._jobs import (
        analyze,
        convert,
        inspect,
        merge,
        preprocess,
        verify,
    )
    from shardmill.client.clients import AsyncClient, Client
    from shardmill.client.errors import APIError, DaemonUnreachableError
    from shardmill.jobs.models import Job, JobPage, JobSummary
    from shardmill.loader import IndexedDataset
    from shardmill_workers.analysis.request import AnalyzeRequest
    from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
    from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest
    from shardmill_workers.errors import (
        DamagedFileError,
        NotReadyError,
        ShardmillError,
        StorageError,
        UnsupportedError,
        UsageError,
        VerificationError,
    )
    from shardmill_workers.watch.request import WatchRequest

__all__ = [
    "APIError",
    "AnalyzeRequest",
    "AsyncClient",
    "Checkpoint",
    "Client",
    "ConvertRequest",
    "DaemonUnreachableError",
    "DamagedFileError",
    "IndexedDataset",
    "InspectRequest",
    "Job",
    "JobPage",
    "JobSummary",
    "MergeRequest",
    "NotReadyError",
    "PreprocessRequest",
    "ShardmillError",
    "StorageError",
    "Tensors",
    "UnsupportedError",
    "UsageError",
    "VerificationError",
    "VerifyRequest",
    "WatchRequest",
    "__version__",
    "analyze",
    "convert",
    "inspect",
    "merge",
    "open_checkpoint",
    "preprocess",
    "verify",
]

# Any other name is an error or a request.
_HOMES = {
    "shardmill._checkpoint": "Checkpoint Tensors open_checkpoint",
    "shardmill._jobs": "analyze convert inspect merge preprocess verify",
    "shardmill.client.clients": "AsyncClient Client",
    "shardmill.client.errors": "APIError DaemonUnreachableError",
    "shardmill.jobs.models": "Job JobPage JobSummary",
    "shardmill.loader": "IndexedDataset",
}

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> Any:
        """Import on first use: commands and the loader never pay for httpx and pydantic."""
        if name not in __all__:
            raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
        other = f"shardmill_workers.{'errors' if name.endswith('Error') else 'kinds'}"
        home = next((home for home, names in _HOMES.items() if name in names.split()), other)
        return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return __all__
