"""Keeps a plan small in every process: compressed, in pages of which a task opens one."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from zlib_ng import zlib_ng

from shardmill_workers.pipeline.plan import Task
from shardmill_workers.transfer.outputs import LaneGroup, Output

T = TypeVar("T")

_PAGE_OUTPUTS = 2048


class Packed(Generic[T]):
    """A value that stays bytes in the coordinating process, which never looks into it."""

    def __init__(self, value: T) -> None:
        self._data = zlib_ng.compress(pickle.dumps(value), 1)

    def unpacked(self) -> T:
        value: T = pickle.loads(zlib_ng.decompress(self._data))
        return value


class Page(NamedTuple):
    """Neighbouring groups, and by their numbers the outputs that they write."""

    groups: list[LaneGroup]
    outputs: dict[int, Output]


class PageMark(NamedTuple):
    page: int
    group: int


def _pages(outputs: Sequence[Output], groups: Sequence[LaneGroup]) -> Iterator[Page]:
    """Only outputs not met before fill a page, or those that many tasks share would make many."""
    page, met = Page([], {}), set[int]()
    met_before = 0
    for group in groups:
        page.groups.append(group)
        page.outputs.update((lane.output, outputs[lane.output]) for lane in group.lanes)
        met.update(lane.output for lane in group.lanes)
        if len(met) - met_before >= _PAGE_OUTPUTS:
            yield page
            page, met_before = Page([], {}), len(met)
    if page.groups:
        yield page


class PagedPlan:
    """All the groups of a phase. A worker keeps only the page that it last opened."""

    def __init__(self, pages: list[Packed[Page]]) -> None:
        self._pages = pages
        self._open: dict[int, Page] = {}

    def look_up(self, mark: PageMark) -> tuple[dict[int, Output], LaneGroup]:
        if mark.page not in self._open:
            self._open.clear()
            self._open[mark.page] = self._pages[mark.page].unpacked()
        page = self._open[mark.page]
        return page.outputs, page.groups[mark.group]


def bind(
    outputs: Sequence[Output], groups: Sequence[LaneGroup]
) -> tuple[PagedPlan, list[Task[PageMark]]]:
    """Return the pages, and a task for each group."""
    pages: list[Packed[Page]] = []
    tasks: list[Task[PageMark]] = []
    for page in _pages(outputs, groups):
        for index, group in enumerate(page.groups):
            tasks.append(Task(str(len(tasks)), group.size, PageMark(len(pages), index)))
        pages.append(Packed(page))
    return PagedPlan(pages), tasks
