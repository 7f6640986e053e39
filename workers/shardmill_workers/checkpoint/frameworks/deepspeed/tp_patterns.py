"""`universal_checkpoint_info`: which rule joins the tensor-parallel slices of each name."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardmill_workers import storage
from shardmill_workers.errors import ShardmillError, UnsupportedError
from shardmill_workers.formats.small_files import read_json_object
from shardmill_workers.sizes import MIB

INFO_KEY = "universal_checkpoint_info"
REPLICATED = "tp_replicated_parameter_patterns"
AVERAGED = "parameter_to_average_patterns"
ROW_PARALLEL = "parameter_with_row_parallelism_patterns"
COLUMN_PARALLEL = "parameter_with_column_parallelism_patterns"
"""Ours: DeepSpeed has no key for what it takes every other tensor to be."""
FIRST_STAGE = "pipeline_replicated_parameter_patterns"
VOCABULARY = "vocabulary_parameter_patterns"
TWO_PARTS = "parameter_with_2_sub_params_cat_dim_0"
SUB_PARAMETERS = "parameter_with_sub_params"
UNSUPPORTED = "autotp_unsupported_parameter_patterns"
AFFINE = "affine_map"
VOCABULARY_SIZE = "original_vocab_size"
SHARD_WIDTHS = "sub_param_shard_widths"

_LISTS = (REPLICATED, AVERAGED, ROW_PARALLEL, COLUMN_PARALLEL, VOCABULARY, TWO_PARTS)
_UNUSED = ("universal_checkpoint_version",)
_KNOWN = (
    *_LISTS,
    FIRST_STAGE,
    SUB_PARAMETERS,
    UNSUPPORTED,
    AFFINE,
    VOCABULARY_SIZE,
    SHARD_WIDTHS,
    *_UNUSED,
)
_AFFINE_VERSION = 1
_MOST_MATCH_SECONDS = 0.5
_LITERAL = re.compile(r"\^((?:\w|\\[.-])*)\$")


class _Table:
    """Patterns, each with a value. AutoTP writes one for each name, so those are looked up."""

    def __init__(self, entries: Iterable[tuple[str, Any]]) -> None:
        self._literal: dict[str, tuple[str, Any]] = {}
        self._general: list[tuple[Any, Any]] = []
        for pattern, value in entries:
            if literal := _LITERAL.fullmatch(pattern):
                self._literal[literal[1].replace("\\", "")] = (pattern, value)
                continue
            import regex  # unlike `re`, it can give up; most checkpoints never need it

            try:
                self._general.append((regex.compile(pattern), value))
            except regex.error as error:
                raise ValueError(f"{pattern!r:.200} is no regular expression ({error})") from None

    def matches(self, name: str) -> list[tuple[str, Any]]:
        found = [self._literal[name]] if name in self._literal else []
        for pattern, value in self._general:
            try:
                if pattern.match(name, timeout=_MOST_MATCH_SECONDS):
                    found.append((pattern.pattern, value))
            except TimeoutError:
                raise ShardmillError(
                    f"the pattern {pattern.pattern!r:.200} takes too long to match {name}; "
                    "give a simpler one with --tp-patterns"
                ) from None
        return found

    def unused(self, names: Iterable[str]) -> list[str]:
        used = {pattern for name in names for pattern, _ in self.matches(name)}
        patterns = [p for p, _ in self._literal.values()] + [p.pattern for p, _ in self._general]
        return [pattern for pattern in patterns if pattern not in used]


def _listed(info: Mapping[str, Any], key: str) -> list[Any]:
    value = info.get(key) or []
    if isinstance(value, str):
        raise ValueError(f"{key} is not a list")
    return list(value)


class Patterns:
    def __init__(self, saved: Mapping[str, Any], given: Mapping[str, Any] | None = None) -> None:
        """The user's keys replace the checkpoint's own, and their rules come first."""
        info, self.given_keys = {**saved, **(given or {})}, set(given or ())
        affine = info.get(AFFINE) or {}
        if affine.get("version", _AFFINE_VERSION) > _AFFINE_VERSION:
            raise UnsupportedError(f"{AFFINE} version {affine['version']} is not supported")
        self._tables = {key: _Table((p, True) for p in _listed(info, key)) for key in _LISTS}
        self._tables[UNSUPPORTED] = _Table((p, True) for p in _listed(info, UNSUPPORTED))
        self._tables[FIRST_STAGE] = _Table((p, True) for p in _listed(given or {}, FIRST_STAGE))
        self._tables[AFFINE] = _Table((affine.get("params") or {}).items())
        widths = info.get(SHARD_WIDTHS) or {}
        self._tables[SUB_PARAMETERS] = _Table(
            (pattern, (spec, widths.get(pattern)))
            for spec in _listed(info, SUB_PARAMETERS)
            for pattern in _listed(spec, "patterns")
        )
        self.vocabulary_size = info.get(VOCABULARY_SIZE)
        if self.vocabulary_size is not None and not (
            type(self.vocabulary_size) is int and self.vocabulary_size > 0
        ):
            raise ValueError(f"{VOCABULARY_SIZE} is not a whole number above zero")
        self.are_given = any(info.get(key) for key in (*_LISTS, SUB_PARAMETERS, AFFINE))

    def find(self, key: str, name: str) -> Any:
        """What the first of this kind's patterns to match says, or None."""
        return next((value for _, value in self._tables[key].matches(name)), None)

    def unused(self, names: list[str]) -> list[str]:
        return [pattern for table in self._tables.values() for pattern in table.unused(names)]


async def read_user_patterns(location: str | None) -> dict[str, Any] | None:
    if location is None:
        return None
    file = await storage.stat(location)
    if file is None:
        raise ShardmillError(f"{location} (--tp-patterns) is missing")
    info = await read_json_object(file, 16 * MIB)
    try:
        info = info.get(INFO_KEY, info)
        if unknown := [key for key in info if key not in _KNOWN]:
            raise ValueError(f"{unknown[0]!r:.100} is none of the keys {', '.join(_KNOWN)}")
        Patterns(info)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ShardmillError(f"{location} (--tp-patterns) cannot be read: {error}") from None
    return dict(info)
