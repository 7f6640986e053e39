"""Reads a stranger's pickle. Nothing that it names is imported or called."""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from shardmill_workers.errors import DamagedFileError, NotReadyError
from shardmill_workers.formats.inert import ORDERED_DICT, Global, Instance, Ordered, children
from shardmill_workers.sizes import MIB

MOST_BYTES = 256 * MIB
MOST_DEPTH = 100
MOST_VALUES = 100_000_000
"""Counting a shared value each time that it is used, as comparing or hashing would."""
MOST_MEMORY = 384 * MIB
_COSTS = [
    (350, b"}\x8fR\x81\x92iodc\x93\x91"),  # dicts, sets, calls and names
    (200, b"]lt\x85\x86\x87Q"),  # lists and tuples
    (100, b"pqr\x94XVSTUBC\x8c\x8d\x8e\x96"),  # entries of the memo, and strings
    (64, b"("),
    (40, b"FGIJLM\x8a\x8b"),
]
_COST_OF_OPCODE = [next((n for n, codes in _COSTS if code in codes), 8) for code in range(256)]
"""About the bytes of memory that each takes, beyond its own."""

_MALFORMED = (
    pickle.UnpicklingError,
    struct.error,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    AssertionError,
)
_LEAVES = frozenset((str, int, float, bool, bytes, type(None), Global))


class PickleCutShortError(NotReadyError):
    """The pickle goes on past the bytes given."""


def too_large(origin: str) -> DamagedFileError:
    return DamagedFileError(
        f"{origin}: its pickle is over the limit of {MOST_BYTES // MIB} MiB; "
        "keep large client state in tensors"
    )


class _LimitError(Exception):
    pass


def _require_within_limits(depth: int, values: int) -> None:
    if depth > MOST_DEPTH:
        raise _LimitError(f"is nested more than {MOST_DEPTH} deep")
    if values > MOST_VALUES:
        raise _LimitError(f"expands to more than {MOST_VALUES:,} values")


def _measure(value: Any, level: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """Return a value's depth and expanded size, and refuse those past the limits."""
    if id(value) not in known:
        known[id(value)] = (0, 1)  # what a cycle sees
        _require_within_limits(level, 0)
        depth, values = 0, 1
        for child in children(value):
            if type(child) in _LEAVES:
                values += 1
            else:
                child_depth, child_values = _measure(child, level + 1, known)
                depth, values = max(depth, child_depth), values + child_values
        _require_within_limits(depth + 1, values)
        known[id(value)] = (depth + 1, values)
    return known[id(value)]


def _then_measure_tuple(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_measure(self: "_InertUnpickler") -> None:
        load(self)
        self.measure_tuple(self.stack[-1])

    return load_and_measure


class _InertUnpickler(pickle._Unpickler):
    """The pure-Python unpickler, whose every opcode that would run code is replaced."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: io.BytesIO, persistent: Callable[[Any], Any]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._stream, self._persistent = stream, persistent
        self._nested_tuples: dict[int, tuple[int, int, Any]] = {}

    def load(self) -> Any:
        self.read, self.readline = self._stream.read, self._stream.readline
        self.metastack, self.stack, self.proto = [], [], 0
        self.append, dispatch, read, memory = self.stack.append, self.dispatch, self.read, 0
        while (opcode := read(1)) != pickle.STOP:
            if not opcode:
                raise EOFError
            if (memory := memory + _COST_OF_OPCODE[opcode[0]]) > MOST_MEMORY:
                raise _LimitError(f"would take over {MOST_MEMORY // MIB} MiB of memory")
            dispatch[opcode[0]](self)
        return self.stack.pop()

    def persistent_load(self, identifier: Any) -> Any:
        return self._persistent(identifier)

    def find_class(self, module: str, name: str) -> Global:
        return Global(module, name)

    def measure_tuple(self, value: tuple[Any, ...]) -> None:
        # At once, because using it as a key hashes it recursively, in C.
        depth, values = 1, len(value)
        for item in value:
            if type(item) in (tuple, frozenset):
                item_depth, item_values, _ = self._nested_tuples.get(id(item), (1, len(item), 0))
                depth, values = max(depth, item_depth + 1), values + item_values
        if depth > 1:
            _require_within_limits(depth, values)
            self._nested_tuples[id(value)] = (depth, values, value)

    def _instantiate(self, factory: Any, arguments: list[Any]) -> None:
        self.stack.append(Instance(factory, tuple(arguments)))

    def _describe_call(self, how: Literal["call", "new"], keywords: Any = None) -> None:
        arguments, factory = self.stack.pop(), self.stack.pop()
        if not isinstance(arguments, tuple):
            raise TypeError("a call's arguments are not a tuple")
        if isinstance(factory, Global) and factory == ORDERED_DICT:
            self.stack.append(Ordered(*arguments))
        else:
            self.stack.append(Instance(factory, arguments, how, keywords))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Ordered):
            target.states = (state,)
        else:
            target.states.append(state)

    def _bytearray(self) -> None:
        # The original allocates the stated length before it reads.
        self.stack.append(bytearray(self.read(*struct.unpack("<Q", self.read(8)))))

    dispatch[pickle.REDUCE[0]] = lambda self: self._describe_call("call")
    dispatch[pickle.NEWOBJ[0]] = lambda self: self._describe_call("new")
    dispatch[pickle.NEWOBJ_EX[0]] = lambda self: self._describe_call("new", self.stack.pop())
    dispatch[pickle.FRAME[0]] = lambda self: self.read(8)  # frames only help a reader buffer
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    for _code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET):
        dispatch[_code[0]] = _then_measure_tuple(dispatch[_code[0]])
    for _code in (pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.READONLY_BUFFER):
        del dispatch[_code[0]]


def _no_persistent_ids(identifier: Any) -> Any:
    raise ValueError("it refers to data outside itself")


def read_pickle(
    stream: io.BytesIO, origin: str, persistent: Callable[[Any], Any] = _no_persistent_ids
) -> Any:
    """Read one pickle, leaving the stream after it. `origin` names it in errors."""
    try:
        value = _InertUnpickler(stream, persistent).load()
        _measure(value, 0, {})
    except _LimitError as error:
        raise DamagedFileError(f"{origin}: its pickle {error}, which no checkpoint does") from None
    except (EOFError, *_MALFORMED) as error:
        if isinstance(error, EOFError) or not stream.read(1):
            raise PickleCutShortError(f"{origin} is cut short or damaged; copy it again") from None
        raise DamagedFileError(
            f"{origin} is damaged: its pickle cannot be read ({error!r:.200}); copy it again"
        ) from None
    return value
