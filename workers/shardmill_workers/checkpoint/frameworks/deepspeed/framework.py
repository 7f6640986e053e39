"""DeepSpeed's row of the table of frameworks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.schedules import regrouped_file
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.deepspeed import inspection
from shardmill_workers.checkpoint.frameworks.deepspeed.description import Checkpoint
from shardmill_workers.checkpoint.frameworks.deepspeed.merging import (
    shard_parameters,
    training_state,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.module import read_module
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.native import describe_native
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.ranks import with_true_ranks
from shardmill_workers.checkpoint.frameworks.deepspeed.reading.universal import (
    describe_universal,
    state_files,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.frameworks.deepspeed.writing import universal, zero
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.foreign import (
    as_deepspeed,
    kept_groups,
)
from shardmill_workers.checkpoint.frameworks.deepspeed.writing.run_folder import make_run_folder
from shardmill_workers.checkpoint.frameworks.interface import Copy, Framework, Source, Wanted
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.storage import FileInfo, locations


@dataclass(kw_only=True)
class _Source(Source):
    checkpoint: Checkpoint

    def slices(self) -> tuple[object, dict[str, TrainingState]]:
        checkpoint, states = self.checkpoint, {}
        for mp, shard in enumerate(checkpoint.shards):
            label = f" (mp_rank_{mp:02d})" if len(checkpoint.shards) > 1 else ""
            parameters, groups = shard_parameters(checkpoint, mp), shard.optimizer.settings
            states[label] = TrainingState(parameters, groups=groups, step=checkpoint.step)
        return ("deepspeed", checkpoint.tp, checkpoint.pp, checkpoint.layout == "universal"), states

    def copies(self) -> Iterator[Copy]:
        """The 16-bit weights that stages 1 and 2 keep beside the master ones."""
        checkpoint = self.checkpoint
        if checkpoint.layout in ("stage0", "weights", "universal"):
            return
        for file, shard in zip(checkpoint.model_states, checkpoint.shards, strict=True):
            held = read_module(file).tensors
            for master in shard.optimizer.parameters():
                if (copy := held.get(master.name)) and copy.shape == master.shape and copy.numel:
                    yield Copy(f"{master.name} (in {file.location})", copy, master.weight)
        for file in checkpoint.side_files:
            for key, value in file.tree.items():
                if tensor := file.tensor(value):
                    yield Copy(f"{key}/copy (in {file.location})", tensor)


class DeepSpeed(Framework):
    name = "deepspeed"
    formats = ("universal", "zero")

    def detect(self, folder: Folder) -> bool:
        tag = TagFolder.of(folder)
        return bool(tag.torch_files or tag.parts)

    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        tag = TagFolder.of(folder)
        if tag.is_universal:
            checkpoint = await describe_universal(tag, reader)
        else:
            tag = await with_true_ranks(tag)
            checkpoint = await describe_native(tag, reader, wanted.optimizer)
        if wanted.every_file:
            opened = {file.info for file in checkpoint.files}
            await reader.open_all([f for f in tag.torch_files if f not in opened], shares_tree=True)
        state = await training_state(checkpoint, wanted.tp_patterns, wanted.whole_tensors)
        home, facts = locations.parent(folder.location), inspection.facts(tag, checkpoint)
        return _Source(folder, state, home, [folder.name], facts, checkpoint=checkpoint)

    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        state, warnings = source.state, list[str]()
        state.require_optimizer_states()
        if not isinstance(checkpoint := state.native, Checkpoint):
            checkpoint, state = as_deepspeed(state, request, warnings)
        elif request.format == "universal" and request.stage not in (None, checkpoint.stage):
            checkpoint = replace(checkpoint, next_stage=request.stage)
        if request.dp is None:
            files = universal.write_universal(checkpoint, state, request)
        else:
            files = zero.write_zero(checkpoint, request.dp, request.stage)
        files.warnings += warnings
        if request.bundle:
            await make_run_folder(files, source, checkpoint, reader)
            if not isinstance((saved := source.state).native, Checkpoint):
                count, kept = len(saved.groups), kept_groups(saved)
                files.outputs += await regrouped_file(source.home, count, kept, reader)
        return files

    async def describe_incomplete(self, folder: Folder) -> dict[str, Any]:
        return await inspection.incomplete_facts(TagFolder.of(folder))

    async def torch_files(self, folder: Folder) -> list[FileInfo]:
        tag = TagFolder.of(folder)
        return [*tag.torch_files, *(await state_files(tag)).values()]
