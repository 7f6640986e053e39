"""From a source to the files of a format, for every job that needs them."""

from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import without_prefix
from shardmill_workers.checkpoint.containers.folder import blame_file
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.jobs.bundles import complete_bundle
from shardmill_workers.checkpoint.jobs.frameworks import writer_of
from shardmill_workers.checkpoint.requests import WEIGHT_FORMATS, ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import UnsupportedError


def wanted_for(request: ConvertRequest, patterns: dict[str, Any] | None) -> Wanted:
    return Wanted(
        optimizer=request.format not in WEIGHT_FORMATS,
        whole_tensors=request.format != "zero",
        dtype=request.weight_type,
        model_key=request.model_key,
        tp_patterns=patterns,
    )


def _translated(state: TrainingState, request: ConvertRequest) -> TrainingState:
    if state.no_tensors and request.format != "zero":
        raise UnsupportedError(state.no_tensors)
    if state.no_untrained and not request.trainable_only:
        raise UnsupportedError(state.no_untrained)
    return (
        state if request.format in WEIGHT_FORMATS else without_prefix(state, request.strip_prefix)
    )


async def produce(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    with blame_file(source.folder.title):
        source = replace(source, state=_translated(source.state, request))
        files = await writer_of(request.format).write(source, request, reader)
    files.holds = files.holds or source.state
    if files.bundle:
        await complete_bundle(files, source, reader)
    return files
