"""Matches the parameters of an optimizer that only numbers them with their names."""

from collections.abc import Callable, Sequence
from typing import Any

_MOST_PARTIAL_MATCHES = 2000

_Match = tuple[Any, int, str] | None
"""A linked list of (earlier matches, group, name)."""


class UnmatchedError(Exception):
    """No match is possible, or several are."""


def match_in_order(
    names: Sequence[str], sizes: Sequence[int], fits: Callable[[int, int, str], bool]
) -> list[list[str]]:
    """Deal names to groups of these sizes, keeping their order. Those left over are frozen."""
    # For each count of names dealt to each group: one way to get there, and if it is the only one.
    reached: dict[tuple[int, ...], tuple[_Match, bool]] = {(0,) * len(sizes): (None, True)}
    for seen, name in enumerate(names, start=1):
        following: dict[tuple[int, ...], tuple[_Match, bool]] = {}
        for dealt, (match, is_only) in reached.items():
            moves: list[tuple[tuple[int, ...], _Match]] = [(dealt, match)]
            moves += [
                ((*dealt[:group], count + 1, *dealt[group + 1 :]), (match, group, name))
                for group, count in enumerate(dealt)
                if count < sizes[group] and fits(group, count, name)
            ]
            for counts, extended in moves:
                if sum(sizes) - sum(counts) <= len(names) - seen:
                    following[counts] = (extended, is_only and counts not in following)
        if len(following) > _MOST_PARTIAL_MATCHES:
            raise UnmatchedError
        reached = following
    match, is_only = reached.get(tuple(sizes), (None, False))
    if not is_only:
        raise UnmatchedError
    groups: list[list[str]] = [[] for _ in sizes]
    while match:
        match, group, name = match
        groups[group].append(name)
    return [group[::-1] for group in groups]
