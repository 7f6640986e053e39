"""Finds each parameter in the distributed optimizer's flat buffers, which hold no names.

A rank's buffers, from its last pipeline stage to its first, hold the model's parameters in reverse
order of registration. That order differs between kinds of layers, so each slice is recognized by
its first values. All tensor-parallel ranks have their slices in the same places.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill_workers.checkpoint.architectures.megatron_names import EMBEDDING
from shardmill_workers.checkpoint.frameworks.megatron.slots import Slot, as_registered
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.transfer.fetching import peek

MASTER = "param"
ALIGNMENT = 64
_SAMPLE = 64
_BUCKETS_AT_ONCE = 8


@dataclass
class Bucket:
    master: Tensor
    dtype: DType
    """Of the model's weights."""
    likely: Sequence[int]
    """Where slices probably start. These are read in one go."""
    rank: int = 0
    is_joined: bool = False
    """Whether it is several buckets, end to end."""
    samples: dict[int, bytes] = field(default_factory=dict)

    async def read(self, starts: Iterable[int]) -> None:
        new = [at for at in starts if at not in self.samples and 0 <= at < self.master.numel]
        slices = (self.master.flat_slice(at, (min(_SAMPLE, self.master.numel - at),)) for at in new)
        found = await peek([s.cast(self.dtype, "").content for s in slices], 8 * _SAMPLE)
        self.samples.update(zip(new, found, strict=True))


class Place(NamedTuple):
    bucket: int
    offset: int


class _Search:
    def __init__(self, slots: Sequence[Slot], samples: Sequence[bytes], is_fused: bool) -> None:
        self.places: dict[Slot, Place] = {}
        self._samples, self._is_fused = dict(zip(slots, samples, strict=True)), is_fused
        self._left: dict[object, list[Slot]] = defaultdict(list)
        """By type and block, last first."""
        for slot in reversed(as_registered(slots, is_fused)):
            self._left[slot.shares[0].dtype, slot.block].append(slot)
        self._embedding = [slot for slot in slots if slot.key == EMBEDDING]

    def candidates(self, dtype: DType) -> list[Slot]:
        """The rest of the last block. Later stages may hold a copy of the embedding too."""
        rests = (rest for rest in self._left.values() if rest and rest[0].shares[0].dtype == dtype)
        rest = next(rests, [])
        return rest + [slot for slot in self._embedding if slot not in rest]

    def match(self, bucket: Bucket, start: int, candidates: Iterable[Slot]) -> Slot | None:
        sample, room = bucket.samples.get(start, b""), bucket.master.numel - start
        fitting = [
            slot
            for slot in candidates
            if sample.startswith(self._samples[slot]) and slot.shares[0].numel <= room
        ]
        if fitting[1:] and any(slot.rank_in_block(self._is_fused) is None for slot in fitting):
            raise UnsupportedError(
                f"{name_some(slot.title for slot in fitting)} have the same values, so their "
                "places in the optimizer's buckets cannot be told apart"
            )
        return fitting[0] if fitting else None

    def take(self, slot: Slot, place: Place) -> None:
        self.places[slot] = place
        rest = self._left[slot.shares[0].dtype, slot.block]
        # The embedding's own place, on the first stage, comes after every layer.
        if slot in rest and (
            slot.key != EMBEDDING or self.candidates(slot.shares[0].dtype) == rest
        ):
            rest.remove(slot)


def _starts(bucket: Bucket, origin: int, end: int, last: Sequence[Slot]) -> Iterator[int]:
    """Where the next slice may start. `origin` is that of the bucket which `end` is in."""
    yield end + (origin - end) % ALIGNMENT
    if bucket.is_joined:
        yield end
        # A tied embedding gets a bucket of its own, after padding.
        yield from (max(bucket.master.numel - slot.shares[0].numel, end) for slot in last)


async def find_places(
    slots: Sequence[Slot], buckets: Sequence[Bucket], is_fused: bool
) -> dict[Slot, Place]:
    """`buckets` are those of tensor-parallel rank 0, and each pipeline rank's are in order.

    A virtual stage without experts has no buffer for them, so the ranks' turns are not known.
    """
    contents = [
        s.shares[0].flat_slice(0, (min(_SAMPLE, s.shares[0].numel),)).content for s in slots
    ]
    search = _Search(slots, await peek(contents, 8 * _SAMPLE), is_fused)
    await map_bounded(lambda bucket: bucket.read([0, *bucket.likely]), buckets, _BUCKETS_AT_ONCE)
    pending = dict(enumerate(buckets))
    while pending:
        heads = sorted({b.rank: n for n, b in reversed(pending.items())}.values())
        fitting = (
            n for n in heads if search.match(pending[n], 0, search.candidates(pending[n].dtype))
        )
        bucket = pending.pop(number := next(fitting, heads[0]))
        origin = end = 0
        while candidates := search.candidates(bucket.dtype):
            for start in _starts(bucket, origin, end, candidates[-1:]):
                await bucket.read([start])
                if slot := search.match(bucket, start, candidates):
                    break
            else:
                break
            search.take(slot, Place(number, start))
            origin = start if (start - origin) % ALIGNMENT else origin
            end = start + slot.shares[0].numel
    if lost := [
        s.title for s in reversed(as_registered(slots, is_fused)) if s not in search.places
    ]:
        raise UnsupportedError(
            f"the optimizer's buckets hold no master weights that round to {name_some(lost)}"
        )
    return search.places


def fill(slot: Slot, offset: int, flats: Sequence[dict[str, Tensor]]) -> None:
    """`flats` are the states of its bucket, by tensor-parallel rank."""
    shape = slot.shares[0].shape
    if any(offset + slot.shares[0].numel > flat.numel for own in flats for flat in own.values()):
        raise UnsupportedError(f"the optimizer's buckets end before {slot.title} does")
    slot.states = {s: [own[s].flat_slice(offset, shape) for own in flats] for s in flats[0]}
