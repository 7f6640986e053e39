"""Any source, as a universal or an ordinary checkpoint."""

from dataclasses import replace

from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.schedules import regrouped_file
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.deepspeed.writing import universal
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.foreign import (
    as_deepspeed,
    kept_groups,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.run_folder import make_run_folder
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest


async def write_deepspeed(source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
    state, warnings = source.state, list[str]()
    state.require_optimizer_states()
    if not isinstance(checkpoint := state.native, Checkpoint):
        checkpoint, state = as_deepspeed(state, request, warnings)
    if request.format == "universal":  # only stage 3 loads bare tensors
        checkpoint = replace(checkpoint, next_stage=3 if request.bare else request.stage)
    if request.dp is None:
        files = universal.write_universal(checkpoint, state, request)
    else:
        from shardmill_workers.checkpoint.frameworks.deepspeed.writing.zero import write_zero

        files = write_zero(checkpoint, request.dp, request.stage)
    files.warnings += warnings
    if request.bundle:
        await make_run_folder(files, source, checkpoint, reader)
        if not isinstance((saved := source.state).native, Checkpoint):
            count, kept = len(saved.groups), kept_groups(saved)
            files.outputs += await regrouped_file(source.home, count, kept, reader)
    return files
