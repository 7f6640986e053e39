"""Workers that the scan of a large compressed file leaves idle tokenize its spools meanwhile.

A follower is the scan's last kind of task, so it starts only where a worker has nothing else to
do. No result depends on it: what it leaves undone, for whatever cause, the next phase does.
"""

import asyncio
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np

from shardmill_workers import storage
from shardmill_workers.corpus.chunks import LONG_RECORD, read_spool
from shardmill_workers.corpus.reading.bridge import Bridge, SourceFile, pull
from shardmill_workers.corpus.reading.compression import zstd
from shardmill_workers.corpus.scan_task import ScanSettings, ScanWork, scan_pieces, spool_stem
from shardmill_workers.corpus.scratch import ScratchFile, describe
from shardmill_workers.corpus.tokenize_task import Selected, TokenizeSettings, Tokens, encoded
from shardmill_workers.corpus.tokenizing.fast_engines import DisagreementError
from shardmill_workers.errors import ShardmillError
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Task
from shardmill_workers.storage import FileInfo, locations

_FOLLOWERS = 32
"""So many tasks there always are, since a resumed phase must have the same ones."""
_LEAST_CHUNKS = 8
_PATIENCE_SECONDS = 30
_POLL_SECONDS = {False: 0.01, True: 0.5}  # by whether it is a blob store


class Ahead(TypedDict):
    spool: ScratchFile
    tokens: ScratchFile
    engine: str


class Followed(TypedDict):
    ahead: list[Ahead]
    disagreement: str | None
    """Why the fast engine must not be trusted, if a sample showed that."""


@dataclass(frozen=True)
class _Follower:
    stem: str
    first: int
    stride: int


async def scan_with_followers(
    run: Run, works: Sequence[ScanWork], scan: ScanSettings, tokenize: TokenizeSettings
) -> tuple[list[Any], list[Followed]]:
    """Return the results of `works`, and what was tokenized meanwhile."""
    tasks: list[Task[Any]] = [Task(work.name, work.size, work) for work in works]
    least = _LEAST_CHUNKS * scan.chunk_bytes
    large = [work for work in works if work.pieces[0].format is None and work.size >= least]
    if not 0 < len(large) < _FOLLOWERS:
        return await run.phase(Phase("scan", "bytes", scan_pieces, scan, tasks)), []
    each = min(run.workers - len(large), _FOLLOWERS) // len(large) or int(run.workers > len(large))
    for number in range(_FOLLOWERS):
        first, work = number // len(large), large[number % len(large)]
        follower = _Follower(spool_stem(scan, work), first, each) if first < each else None
        tasks.append(Task(f"follower {number}", 0, follower))
    stems = {spool_stem(scan, work) for work in large}
    results = await run.phase(Phase("scan", "bytes", _work, (scan, tokenize, stems), tasks))
    return results[: len(works)], list(filter(None, results[len(works) :]))


async def _work(
    shared: tuple[ScanSettings, TokenizeSettings, set[str]],
    work: ScanWork | _Follower | None,
    advance: Advance,
) -> Any:
    scan, tokenize, followed = shared
    if not isinstance(work, ScanWork):
        return await _follow(tokenize, work) if work else None
    result = await scan_pieces(scan, work, advance)
    if (stem := spool_stem(scan, work)) in followed:
        await storage.write_file(f"{stem}-read", b"")
    return result


async def _follow(settings: TokenizeSettings, follower: _Follower) -> Followed:
    done = Followed(ahead=[], disagreement=None)
    number, before = 0, None
    try:
        while spool := await _wait_for(follower.stem, number):
            if before and (number - 1) % follower.stride == follower.first:  # now it is whole
                done["ahead"].append(await _tokenize(settings, await describe(before.location)))
            number, before = number + 1, spool
    except DisagreementError as error:
        done["disagreement"] = str(error)
    except (ShardmillError, zstd.ZstdError, MemoryError):
        pass  # a spool of an attempt that was cut off may be anything, and matches no chunk
    return done


async def _wait_for(stem: str, number: int) -> FileInfo | None:
    """Nothing once the file has been read, or if its reader stands still."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline and not await storage.stat(f"{stem}-read"):
        if spool := await storage.stat(f"{stem}-{number}"):
            return spool
        await asyncio.sleep(_POLL_SECONDS[locations.is_url(stem)])
    return None


def _encoded_spool(
    settings: TokenizeSettings, spool: FileInfo, bridge: Bridge
) -> Generator[list[Tokens], None, None]:
    def selected() -> Generator[Selected, None, None]:
        first = 0
        for batch in read_spool(SourceFile(spool, bridge)):
            if batch.size > LONG_RECORD:  # if it ends a worker, then in a task that names it
                raise ShardmillError("left to the next phase")
            yield Selected(batch.columns, np.arange(first, first + batch.documents), batch.size)
            first += batch.documents

    return encoded(settings, selected(), lambda *_, **__: None)


async def _tokenize(settings: TokenizeSettings, spool: ScratchFile) -> Ahead:
    batches = pull(partial(_encoded_spool, settings, FileInfo(**spool)), settings.engine.thread)
    async with aclosing(batches):
        tokens = Tokens.joined([one async for some in batches for one in some], settings)
    location = f"{spool['location']}-{uuid.uuid4().hex}"
    await storage.write_file(location, tokens.pack())
    engine = settings.engine.encoder.engine_name
    return Ahead(spool=spool, tokens=await describe(location), engine=engine)
