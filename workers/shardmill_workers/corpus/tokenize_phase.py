"""The second phase: tokenizes the chunks that the scan found, each task into files of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shardmill_workers.corpus import sizing
from shardmill_workers.corpus.chunks import Chunk
from shardmill_workers.corpus.following import Followed
from shardmill_workers.corpus.scratch import ScratchFile
from shardmill_workers.corpus.tokenize_task import (
    Tokenized,
    TokenizeSettings,
    Work,
    name_of,
    tokenize,
)
from shardmill_workers.corpus.tokenizing.fast_engines import DisagreementError
from shardmill_workers.pipeline.plan import Phase, Run, Task
from shardmill_workers.storage import FileInfo


def _tasks(
    chunks: Sequence[Chunk], settings: TokenizeSettings, ahead: Mapping[FileInfo, ScratchFile]
) -> list[Task[Work]]:
    limit = sizing.tokenizing_bytes(sum(chunk.size for chunk in chunks), settings.tokenizer.is_bpe)
    tasks, first = [], 0
    for group in sizing.pack(chunks, lambda chunk: chunk.size, limit):
        files = (chunk.piece.file for chunk in group)
        work = Work(first, group, {file: ahead[file] for file in files if file in ahead})
        tasks.append(Task(name_of(work), sum(chunk.size for chunk in group), work))
        first += sum(chunk.documents for chunk in group)
    return tasks


async def tokenize_chunks(
    run: Run, chunks: Sequence[Chunk], settings: TokenizeSettings, followed: Sequence[Followed]
) -> list[Tokenized]:
    ahead = {FileInfo(**a["spool"]): a["tokens"] for some in followed for a in some["ahead"]}
    try:
        if seen := next(filter(None, (some["disagreement"] for some in followed)), None):
            raise DisagreementError(seen)
        return await run.phase(
            Phase("tokenize", "bytes", tokenize, settings, _tasks(chunks, settings, ahead))
        )
    except DisagreementError as error:
        run.warn(f"{error}, so all was tokenized again without a fast engine")
    settings = replace(settings, fast=False, folder=f"{settings.folder}-again")
    return await run.phase(
        Phase("tokenize again", "bytes", tokenize, settings, _tasks(chunks, settings, {}))
    )
