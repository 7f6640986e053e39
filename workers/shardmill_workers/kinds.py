"""The kinds of job."""

from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest
from shardmill_workers.watch.request import WatchRequest

AnyRequest = (
    ConvertRequest
    | InspectRequest
    | VerifyRequest
    | PreprocessRequest
    | MergeRequest
    | AnalyzeRequest
)
"""Those that have a plan."""

StandingRequest = WatchRequest
"""One that runs until it is cancelled, and queues others."""
