"""The samples of any Python object with `len` and indexing, such as a torch `Dataset`."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill_workers.analysis import lending
from shardmill_workers.analysis.custom import sample_range, users_code
from shardmill_workers.analysis.metrics import Arrays
from shardmill_workers.analysis.samples import TASK_SAMPLES, Block, Samples
from shardmill_workers.errors import ShardmillError
from shardmill_workers.formats.indexed import Integers

_TOKEN_KEYS = ("input_ids", "tokens", "text")
_USUAL_TASKS = 64


@dataclass(frozen=True)
class _ItemBlock(Block):
    items: list[Any]
    loan: lending.Loan

    def batches(self, size: int, arrays: Arrays) -> Iterator[tuple[Integers, Any]]:
        """The items as a `DataLoader` would join them."""
        from torch.utils.data import default_collate

        what = "collate_fn" if self.loan.collate_fn else "torch's default collate_fn"
        with users_code(what, self.first, self.stop - 1):
            batch = (self.loan.collate_fn or default_collate)(list(self.items))
        yield np.arange(self.first, self.stop), batch if arrays == "torch" else _to_numpy(batch)


@dataclass(frozen=True)
class MapStyleSamples(Samples):
    count: int
    loan: str
    batch_size: int

    def task_count(self) -> int:
        batches = -(-self.count // self.batch_size)
        return max(min(batches, _USUAL_TASKS), -(-self.count // TASK_SAMPLES))

    async def blocks(
        self, start: int, stop: int, *, lengths: bool, tokens: bool, whole_samples: bool
    ) -> AsyncGenerator[Block, None]:
        loan = lending.borrow(self.loan)
        for first in range(start, stop, self.batch_size):
            ids = range(first, min(first + self.batch_size, stop))
            edges, flat = np.zeros(len(ids) + 1, np.int64), np.empty(0, np.int64)
            with users_code("reading the dataset", ids[0], ids[-1]):
                read_many = getattr(loan.dataset, "__getitems__", None)
                items = read_many(list(ids)) if read_many else [loan.dataset[at] for at in ids]
                if lengths:
                    rows = [_tokens_of(item, loan.tokens_key) for item in items]
                    edges[1:] = np.cumsum([len(row) for row in rows])
                    flat = _join(rows, ids)
            yield _ItemBlock(first, edges, flat, len(ids), items, loan)


def _tokens_of(item: Any, key: str | int | None) -> Any:
    if key is not None:
        item = item[key]
    elif isinstance(item, Mapping):
        found = next((name for name in _TOKEN_KEYS if name in item), None)
        if found is None:
            raise ShardmillError(
                f"the built-in metrics need tokens, and a sample has only the keys "
                f"{', '.join(map(str, item))}; name one as tokens_key"
            )
        item = item[found]
    elif isinstance(item, tuple | list) and item and np.ndim(item[0]):
        item = item[0]
    return np.asarray(item).reshape(-1)


def _join(rows: list[Any], ids: range) -> Any:
    # An empty list has no integer dtype.
    filled = [row for row in rows if len(row)]
    if wrong := {row.dtype.name for row in filled if row.dtype.kind not in "iu"}:
        raise ShardmillError(
            f"the built-in metrics need token ids, and found {wrong.pop()} in "
            f"{sample_range(ids[0], ids[-1])}; say where the ids are, with tokens_key"
        )
    return np.concatenate([np.empty(0, np.int64), *filled], dtype=np.int64, casting="unsafe")


def _to_numpy(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _to_numpy(value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        values = map(_to_numpy, batch)
        return type(batch)(*values) if hasattr(batch, "_fields") else list(values)
    return batch.numpy(force=True) if hasattr(batch, "numpy") else batch
