"""How a task's result, which is JSON, names the scratch files that it wrote."""

from typing import TypedDict

from shardmill_workers import storage
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.errors import StorageError
from shardmill_workers.formats.indexed import IndexLayout, Pair, PairWriter
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.storage import FileInfo


class ScratchFile(TypedDict):
    location: str
    size: int
    version: str


class ScratchPair(TypedDict):
    data: ScratchFile
    index: ScratchFile
    sequences: int
    documents: int


async def describe(location: str) -> ScratchFile:
    file = await storage.stat(location)
    if file is None:
        raise StorageError(f"{location} was removed while the job ran")
    return ScratchFile(location=location, size=file.size, version=file.version)


async def write_part(prefix: str, sequences: Sequences) -> ScratchPair:
    """A part is a run of finished documents, kept as a small dataset until all are joined."""
    data, index, ids = f"{prefix}.bin", f"{prefix}.idx", sequences.ids
    async with PairWriter(data, index, ids.dtype, "megatron", len(ids)) as writer:
        await writer.write_tokens(ids)
        writer.add_sequences(sequences.sizes)
        writer.add_documents(sequences.document_sizes())
    return ScratchPair(
        data=await describe(data),
        index=await describe(index),
        sequences=writer.sequences,
        documents=writer.documents,
    )


def as_pair(part: ScratchPair, dtype: str) -> Pair:
    layout = IndexLayout(CODES["megatron"][dtype], part["sequences"], part["documents"] + 1)
    return Pair(FileInfo(**part["data"]), FileInfo(**part["index"]), layout, dtype)
