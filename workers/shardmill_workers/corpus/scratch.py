"""How a task's result, which is JSON, names the scratch files that it wrote."""

from typing import TypedDict

from shardmill_workers import storage
from shardmill_workers.corpus.sequences import Sequences
from shardmill_workers.errors import StorageError
from shardmill_workers.formats.indexed import IndexLayout, Pair, PairWriter
from shardmill_workers.formats.indexed.layout import CODES
from shardmill_workers.storage import FileInfo


class Stored(TypedDict):
    location: str
    size: int
    version: str


class StoredPair(TypedDict):
    data: Stored
    index: Stored
    sequences: int
    documents: int


async def describe(location: str) -> Stored:
    file = await storage.stat(location)
    if file is None:
        raise StorageError(f"{location} was removed while the job ran")
    return Stored(location=location, size=file.size, version=file.version)


async def write_part(prefix: str, sequences: Sequences) -> StoredPair:
    """A part is a run of finished documents, kept as a small dataset until all are joined."""
    data, index, ids = f"{prefix}.bin", f"{prefix}.idx", sequences.ids
    async with PairWriter(data, index, ids.dtype, "megatron", len(ids)) as writer:
        await writer.write_tokens(ids)
        writer.add_sequences(sequences.sizes)
        writer.add_documents(sequences.document_sizes())
    return StoredPair(
        data=await describe(data),
        index=await describe(index),
        sequences=writer.sequences,
        documents=writer.documents,
    )


def as_pair(part: StoredPair, dtype: str) -> Pair:
    layout = IndexLayout(CODES["megatron"][dtype], part["sequences"], part["documents"] + 1)
    return Pair(FileInfo(**part["data"]), FileInfo(**part["index"]), layout, dtype)
