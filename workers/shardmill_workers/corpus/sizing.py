"""The sizes of tasks. They follow from the input alone, so any number of workers can resume."""

from collections.abc import Callable, Iterable, Iterator
from math import isqrt
from typing import TypeVar

from shardmill_workers.sizes import KIB, MIB

T = TypeVar("T")


def task_bytes(total: int) -> int:
    """The text for one task. Tasks grow in size and number alike, until memory limits the size."""
    return min(max(isqrt(total * 64 * KIB), 128 * KIB), 32 * MIB)


def tokenizing_bytes(total: int, is_bpe: bool) -> int:
    """BPE's fast engine ends a small task so soon that its files and messages would count."""
    return max(task_bytes(total), min((total - 32 * MIB) // 16, 32 * MIB) if is_bpe else 0)


def bucket_bytes(total: int) -> int:
    """The tokens that one task of a shuffle sorts in memory."""
    return min(max(isqrt(total * MIB), MIB), 32 * MIB)


def pack(
    items: Iterable[T],
    size_of: Callable[[T], int],
    limit: int,
    kind: Callable[[T], object] = lambda _: None,
) -> list[list[T]]:
    """Group neighbours of one kind, up to `limit`; a larger item is alone."""
    groups: list[list[T]] = []
    total = 0
    for item in items:
        size = size_of(item)
        if not groups or total + size > limit or kind(item) != kind(groups[-1][0]):
            groups.append([])
            total = 0
        groups[-1].append(item)
        total += size
    return groups


def fill(items: Iterable[T], size_of: Callable[[T], int], least: int) -> Iterator[list[T]]:
    """Group neighbours as they come, ending each group once it has reached `least`."""
    group: list[T] = []
    total = 0
    for item in items:
        group.append(item)
        if (total := total + size_of(item)) >= least:
            yield group
            group, total = [], 0
    if group:
        yield group
