"""Writes inert descriptions back as the classes and calls that they stand for."""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from shardmill_workers.formats.inert import ORDERED_DICT, Global, Instance, Ordered

_PROTOCOL = 2  # the only one that `torch.load(weights_only=True)` reads
_BATCH = 1000
_PLAIN = frozenset((int, str, bool, tuple, list, dict))


class _InertPickler(pickle._Pickler):
    memo: dict[int, tuple[int, Any]]
    write: Callable[[bytes], object]
    get: Callable[[int], bytes]
    memoize: Callable[[Any], None]

    def __init__(self, stream: io.BytesIO, persistent: Callable[[Any], Any]) -> None:
        super().__init__(stream, _PROTOCOL)
        self._persistent, self.write = persistent, stream.write  # this protocol has no frames
        self._shared: dict[Any, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        return self._persistent(value)

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if (kind := type(value)) is str or kind is Global:
            # Equal names are written once, so the bytes do not depend on object identity.
            value = self._shared.setdefault(value, value)
        if known := self.memo.get(id(value)):
            self.write(self.get(known[0]))
        elif kind in _PLAIN:  # the general way takes twice as long
            self.dispatch[kind](self, value)  # type: ignore[arg-type]
        elif not isinstance(value, (Instance, Global, Ordered)):
            super().save(value, save_persistent_id)  # type: ignore[misc]
        elif isinstance(value, Global):
            self._save_name(value)
        elif isinstance(value, Ordered):
            self._save_call(value, Instance(ORDERED_DICT))
            self._fill(value.items(), pickle.SETITEMS)
            self._set_states(value.states)
        else:
            self._save_call(value, value)
            if value.appended or value.assigned:
                self._fill(((item,) for item in value.appended), pickle.APPENDS)
                self._fill(value.assigned, pickle.SETITEMS)
            self._set_states(value.states)

    def _save_name(self, name: Global) -> None:
        if "." in name.name or "\n" in name.module + name.name:
            # A nested class resolves only under protocol 4.
            self.write(pickle.PROTO + b"\x04")
            self.save(name.module)
            self.save(name.name)
            self.write(pickle.STACK_GLOBAL + pickle.PROTO + bytes([_PROTOCOL]))
        else:
            self.write(pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode())
        self.memoize(name)

    def _save_call(self, value: Any, call: Instance) -> None:
        self.save(call.factory)
        self.save(call.arguments)
        if call.keywords is not None:
            self.save(call.keywords)
            self.write(pickle.NEWOBJ_EX)
        else:
            self.write(pickle.REDUCE if call.how == "call" else pickle.NEWOBJ)
        if known := self.memo.get(id(value)):  # its own arguments led back to it
            self.write(pickle.POP + self.get(known[0]))
        else:
            self.memoize(value)

    def _fill(self, entries: Iterable[tuple[Any, ...]], opcode: bytes) -> None:
        listed = list(entries)
        for first in range(0, len(listed), _BATCH):
            self.write(pickle.MARK)
            for entry in listed[first : first + _BATCH]:
                for item in entry:
                    self.save(item)
            self.write(opcode)

    def _set_states(self, states: Iterable[Any]) -> None:
        for state in states:
            self.save(state)
            self.write(pickle.BUILD)


def write_pickle(value: Any, persistent: Callable[[Any], Any] = lambda _: None) -> bytes:
    stream = io.BytesIO()
    _InertPickler(stream, persistent).dump(value)
    return stream.getvalue()
