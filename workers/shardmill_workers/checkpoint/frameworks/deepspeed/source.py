"""A tag folder of any layout, as the source of a job."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardmill_workers.checkpoint.containers.folder import Folder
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
)
from shardmill_workers.checkpoint.frameworks.deepspeed.tag_folder import TagFolder
from shardmill_workers.checkpoint.frameworks.interface import Copy, Source, Wanted
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.storage import locations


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


async def read_source(folder: Folder, reader: Reader, wanted: Wanted) -> Source:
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
