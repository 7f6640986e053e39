"""The kinds of job."""

from shardmill_workers.analysis.request import AnalyzeRequest
from shardmill_workers.checkpoint.requests import ConvertRequest, InspectRequest, VerifyRequest
from shardmill_workers.corpus.request import MergeRequest, PreprocessRequest

AnyRequest = (
    ConvertRequest
    | InspectRequest
    | VerifyRequest
    | PreprocessRequest
    | MergeRequest
    | AnalyzeRequest
)
