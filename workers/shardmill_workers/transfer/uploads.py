"""Objects whose parts several tasks upload.

A part that holds a late patch cannot be sent when its lane reaches it, so it waits as a scratch
object. That costs one more write and read of it; making it again could take a read for each rank.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from shardmill_workers import storage
from shardmill_workers.concurrency import cancel_and_wait, map_bounded
from shardmill_workers.pipeline.plan import Advance, Phase, Run, Staging, Task
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import Buffer, Writer
from shardmill_workers.storage.base import Blocks, Upload, UploadLostError, part_bytes_for
from shardmill_workers.storage.guard import guarded, permit
from shardmill_workers.storage.scope import note_doubtful_upload

T = TypeVar("T")

_BEGUN_AT_ONCE = 32
_MOST_UNSHARED_BYTES = 256 * MIB

Tag = list[Any]
"""An output's number, a part's index, and what the store has called that part."""
Fill = tuple[int, int, bytes]
"""An output's number, an offset in it, and the bytes that belong there."""


class SharedFile(NamedTuple):
    """An output that several tasks write."""

    name: str
    size: int
    late: Sequence[tuple[int, int]] = ()
    """The offset and size of each late patch."""

    @property
    def part_bytes(self) -> int:
        return part_bytes_for(self.size)

    def parts_of(self, offset: int, size: int) -> range:
        return range(offset // self.part_bytes, -(-(offset + size) // self.part_bytes))


class Target(NamedTuple):
    """A shared file whose upload has begun."""

    output: int
    file: SharedFile
    upload: Upload
    waiting: str
    """The folder of its scratch objects."""

    async def send(self, index: int, blocks: Sequence[Buffer]) -> Tag:
        await permit(self.upload.location)
        multipart = storage.blob_store(self.upload.location).multipart
        return [self.output, index, await multipart.put_part(self.upload, index + 1, blocks)]


class PartWriter(Writer):
    """Writes a lane of whole parts."""

    def __init__(self, target: Target, start: int, tags: list[Tag], held_bytes: int) -> None:
        self._target, self._tags, self._size = target, tags, target.file.part_bytes
        self._index, self._part = start // self._size, Blocks()
        self._late = {index for patch in target.file.late for index in target.file.parts_of(*patch)}
        self._most_sending = max(1, held_bytes // self._size)
        self._sending: deque[asyncio.Future[None]] = deque()

    async def write(self, *buffers: Buffer) -> None:
        for buffer in filter(len, buffers):
            rest = memoryview(buffer).cast("B")
            while rest:
                if not self._part.size:
                    await self.wait(self._most_sending - 1)
                due = min(self._size, self._target.file.size - self._index * self._size)
                taken = min(len(rest), due - self._part.size)
                self._part.add(rest[:taken])
                rest = rest[taken:]
                if self._part.size == due:
                    sending = self._send(self._index, self._part.close())
                    self._sending.append(asyncio.ensure_future(sending))
                    self._index, self._part = self._index + 1, Blocks()

    async def _send(self, index: int, blocks: Sequence[Buffer]) -> None:
        if index in self._late:
            async with storage.create(f"{self._target.waiting}/{index}", self._size) as writer:
                await writer.write(*blocks)
        else:
            self._tags.append(await self._target.send(index, blocks))

    async def wait(self, most: int) -> None:
        while len(self._sending) > most:
            await self._sending[0]
            self._sending.popleft()

    async def finish(self) -> None:
        assert not self._part.size, "a lane ends where a part does"
        await self.wait(0)

    async def abort(self) -> None:
        """The upload stays open: other tasks share it, and the job ends it if it fails."""
        await cancel_and_wait(self._sending)


def most_unshared(total: int, least: int) -> int:
    """Sharing an upload takes several more round trips, which a smaller object would not win back.

    `total` is the size of all that the job writes.
    """
    return max(least, min(total // 2, _MOST_UNSHARED_BYTES))


async def anew_if_lost(build: Callable[[str], Awaitable[T]]) -> T:
    """A store may lose an upload while a job is suspended. `build` gets a suffix for its phases."""
    for suffix in ("", " again"):
        try:
            return await build(suffix)
        except UploadLostError:
            note_doubtful_upload()
    return await build(" once more")


async def begin_uploads(
    run: Run, files: Mapping[int, SharedFile], suffix: str
) -> dict[int, Target]:
    """A job that resumes finds the same uploads in its journal."""
    staging, tasks = run.staging, [Task("begin", 1, [file.name for file in files.values()])]
    (begun,) = await run.phase(Phase(f"begin uploads{suffix}", "tasks", _begin, staging, tasks))
    return {
        number: Target(number, file, Upload(*upload), staging.scratch(f"parts/{number}"))
        for (number, file), upload in zip(files.items(), begun, strict=True)
    }


async def _begin(staging: Staging, names: list[str], _advance: Advance) -> list[list[str]]:
    async def begin(name: str) -> list[str]:
        await permit(location := staging.path(name))
        return list(await storage.blob_store(location).multipart.begin(location))

    return await map_bounded(begin, names, _BEGUN_AT_ONCE)


async def finish_uploads(
    run: Run, targets: Mapping[int, Target], tags: list[Tag], fills: Iterable[Fill], suffix: str
) -> None:
    waiting: defaultdict[tuple[int, int], list[Fill]] = defaultdict(list)
    for number, offset, data in fills:
        for index in targets[number].file.parts_of(offset, len(data)):
            waiting[number, index].append((number, offset, data))
    if waiting:
        late = [Task(f"{n} {i}", 1, (n, i, own)) for (n, i), own in waiting.items()]
        tags = tags + await run.phase(Phase(f"seal parts{suffix}", "tasks", _seal, targets, late))
    in_order: defaultdict[int, list[str]] = defaultdict(list)
    for number, _, tag in sorted(tags):
        in_order[number].append(tag)
    # A finished upload takes no more parts, so a job that resumes must not have to send any.
    await run.save_progress()
    tasks = [Task(str(number), 1, (number, in_order[number])) for number in targets]
    await run.phase(Phase(f"finish uploads{suffix}", "tasks", _complete, targets, tasks))


async def _seal(
    targets: Mapping[int, Target], task: tuple[int, int, list[Fill]], _advance: Advance
) -> Tag:
    number, index, fills = task
    target = targets[number]
    if (file := await storage.stat(location := f"{target.waiting}/{index}")) is None:
        raise UploadLostError(f"{location} was removed while the job ran; run it again")
    part, start = bytearray(await storage.read(file)), index * target.file.part_bytes
    for _, offset, data in fills:
        first, last = max(offset, start), min(offset + len(data), start + len(part))
        part[first - start : last - start] = data[first - offset : last - offset]
    return await target.send(index, [part])


class _Completion(Writer):
    """Lets the job's guard permit and record the object, as it does any other."""

    def __init__(self, upload: Upload, tags: list[str]) -> None:
        self._upload, self._tags = upload, tags

    async def write(self, *buffers: Buffer) -> None:
        raise NotImplementedError

    async def finish(self) -> None:
        await storage.blob_store(self._upload.location).multipart.complete(self._upload, self._tags)

    async def abort(self) -> None:
        pass


async def _complete(
    targets: Mapping[int, Target], task: tuple[int, list[str]], _advance: Advance
) -> None:
    number, tags = task
    _, file, upload, _ = targets[number]
    assert len(tags) == len(file.parts_of(0, file.size))
    await guarded(_Completion(upload, tags), upload.location, file.size).finish()
