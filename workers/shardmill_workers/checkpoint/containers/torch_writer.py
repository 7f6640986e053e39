"""Lays out torch files whose tensors are recipes."""

from collections.abc import Callable
from typing import Any

from shardmill_workers.formats import zip_writer
from shardmill_workers.formats.torch_pickle import write_tree
from shardmill_workers.transfer.content import Constant, Content
from shardmill_workers.transfer.outputs import Segment


class TorchTemplate:
    """A torch file that is laid out once, and can be filled with different data many times."""

    def __init__(self, tree: Any) -> None:
        pickled, self._storages = write_tree(tree)
        layout = zip_writer.lay_out(pickled, [stored.size for stored in self._storages])
        self._layout = [Constant(item) if isinstance(item, bytes) else item for item in layout]

    def segments(self, resolve: Callable[[Any], Content] = lambda data: data) -> list[Segment]:
        """`resolve` turns what each storage was given as its data into content."""
        return [
            resolve(self._storages[item].data) if isinstance(item, int) else item
            for item in self._layout
        ]


def torch_file(tree: Any) -> list[Segment]:
    return TorchTemplate(tree).segments()
