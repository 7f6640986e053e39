"""What a pickle's classes and calls become: descriptions that are never imported or run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(eq=False, slots=True)
class Instance:
    """A call that the pickle asks for, and what it would then do to the result."""

    factory: Any
    arguments: tuple[Any, ...] = ()
    how: Literal["call", "new"] = "call"
    keywords: dict[str, Any] | None = None
    states: list[Any] = field(default_factory=list)
    appended: list[Any] = field(default_factory=list)
    assigned: list[tuple[Any, Any]] = field(default_factory=list)

    def extend(self, items: Iterable[Any]) -> None:
        self.appended.extend(items)

    def append(self, item: Any) -> None:
        self.appended.append(item)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assigned.append((key, value))

    @property
    def attributes(self) -> dict[str, Any]:
        return self.states[0] if self.states and isinstance(self.states[0], dict) else {}

    def children(self) -> list[Any]:
        assigned = [item for pair in self.assigned for item in pair]
        return [
            self.factory,
            self.arguments,
            self.keywords,
            *self.states,
            *self.appended,
            *assigned,
        ]


class Ordered(dict[Any, Any]):
    """An `OrderedDict`. A module's state dict has attributes too, which `states` keeps."""

    states: tuple[Any, ...] = ()


ORDERED_DICT = Global("collections", "OrderedDict")


def new_object(module: str, name: str, /, **attributes: Any) -> Instance:
    return Instance(Global(module, name), how="new", states=[attributes])


def children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return [*value, *value.values(), *getattr(value, "states", ())]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return value.children() if isinstance(value, Instance) else ()


def same(first: Any, second: Any) -> bool:
    """Compare by structure, since instances compare by identity and NaN differs from itself."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(v, second[k]) for k, v in first.items())
    if isinstance(first, Instance) and isinstance(second, Instance):
        return same(first.children(), second.children())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return bool(first == second or (first != first and second != second))
