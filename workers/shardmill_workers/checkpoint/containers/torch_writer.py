"""Lays out torch files whose tensors are recipes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardmill_workers.formats import zip_writer
from shardmill_workers.formats.torch_pickle import write_tree
from shardmill_workers.transfer.content import Constant, Content
from shardmill_workers.transfer.outputs import Segment


@dataclass(eq=False)
class _Filled(Sequence[Segment]):
    """Makes each segment when it is asked for: all ranks' together would be millions."""

    layout: Sequence[Segment | int]
    data: Sequence[Any]
    resolve: Callable[[Any], Content]

    def _made(self, item: Segment | int) -> Segment:
        return self.resolve(self.data[item]) if isinstance(item, int) else item

    def __len__(self) -> int:
        return len(self.layout)

    def __getitem__(self, index: int) -> Segment:  # type: ignore[override]
        return self._made(self.layout[index])

    def __iter__(self) -> Iterator[Segment]:
        return map(self._made, self.layout)


class TorchTemplate:
    """A torch file that is laid out once, and can be filled with different data many times."""

    def __init__(self, tree: Any) -> None:
        pickled, storages = write_tree(tree)
        self._data = [stored.data for stored in storages]
        layout = zip_writer.lay_out(pickled, [stored.size for stored in storages])
        self._layout = [Constant(item) if isinstance(item, bytes) else item for item in layout]

    def segments(self, resolve: Callable[[Any], Content] = lambda data: data) -> list[Segment]:
        return list(self.lazy_segments(resolve))

    def lazy_segments(self, resolve: Callable[[Any], Content]) -> Sequence[Segment]:
        """`resolve` turns what each storage was given as its data into content."""
        return _Filled(self._layout, self._data, resolve)


def torch_file(tree: Any) -> list[Segment]:
    return TorchTemplate(tree).segments()
