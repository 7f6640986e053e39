"""Reads `torch_dist`: a DCP of whole tensors, with the optimizer in one of four layouts."""

import math
import re
from collections import defaultdict
from itertools import product
from typing import Any

from shardmill_workers.checkpoint.architectures.megatron_names import (
    has_latent_attention,
    spellings,
    stacked_axes,
)
from shardmill_workers.checkpoint.containers.dcp import Dcp, read_dcp
from shardmill_workers.checkpoint.containers.folder import (
    Folder,
    MissingFilesError,
    is_dcp,
    read_json,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.megatron.assembly import (
    States,
    note_settings,
    proven,
    states_by_key,
)
from shardmill_workers.checkpoint.frameworks.megatron.buckets import (
    ALIGNMENT,
    MASTER,
    Bucket,
    fill,
    find_places,
)
from shardmill_workers.checkpoint.frameworks.megatron.file_names import BACKEND_FILE, COMMON_FILE
from shardmill_workers.checkpoint.frameworks.megatron.run_settings import RunSettings, read_run
from shardmill_workers.checkpoint.frameworks.megatron.slots import BUFFERS, Cut, Slot
from shardmill_workers.checkpoint.tensor import Tensor, assemble
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.formats.torch_pickle import Shape

COMMON_KEY = "common_state/shard_0_1"
_CHAIN = r"(?:chained_(\d+)\.)?"
_OPTIMIZER = re.compile(_CHAIN + r"optimizer\.")
_NAMED = re.compile(_CHAIN + r"optimizer\.state\.(\w+)\.(.+)")
_BUCKET = re.compile(
    _CHAIN + r"optimizer\.distributed\.dp_group_idx_(\d+)\.gbuf_idx_(\d+)\."
    r"dtype_\(torch\.(\w+), [^)]*\)\.bucket_idx_(\d+)\.(\w+)"
)
_WRAPPERS = re.compile(r"((module|model)\.)*")
"""NeMo's prefixes."""


def own_name(key: str) -> str:
    return _WRAPPERS.sub("", key, count=1)


def _unflattened(flat: Tensor, shape: Shape) -> Tensor:
    """`fully_sharded_model_space` has an axis that counts blocks for each axis, then a flat one."""
    if flat.shape == shape or len(flat.shape) != len(shape) + 1 or flat.numel != math.prod(shape):
        return flat
    counts = flat.shape[:-1]
    block = tuple(length // count for length, count in zip(shape, counts, strict=True))
    starts = product(*(range(0, length, step) for length, step in zip(shape, block, strict=True)))
    size = flat.shape[-1]
    return assemble(shape, [(at, flat.flat_slice(n * size, block)) for n, at in enumerate(starts)])


class Dist:
    def __init__(self, dcp: Dcp, run: RunSettings) -> None:
        self._dcp, self.run = dcp, run
        tensors = (key for key, item in dcp.items.items() if item.dtype is not None)
        keys = {
            own_name(k): k for k in tensors if not _OPTIMIZER.match(k) and "_extra_state" not in k
        }
        is_latent = has_latent_attention(keys)
        for name in list(keys):  # our outputs have one norm under each of its names
            first = spellings(name, is_latent)[0]
            if first != name and first in keys and dcp.items[keys[first]] == dcp.items[keys[name]]:
                del keys[name]
        self._keys = dict(sorted(keys.items()))
        self.weights = {name: dcp.tensor(key) for name, key in self._keys.items()}
        has_rng = any(key.startswith("rng_state") for key in dcp.items)
        self.left_out = ["the RNG state"] * has_rng
        self.signature = [dcp.signature]
        self.facts = {"layout": "torch_dist", "ranks": dcp.ranks()}

    def _named_states(self) -> dict[str, States]:
        found: dict[str, States] = defaultdict(dict)
        for key in self._dcp.items:
            if (match := _NAMED.fullmatch(key)) and (name := own_name(match[3])) in self.weights:
                state = MASTER if match[2] == "fp32_param" else match[2]
                if state != MASTER or self._dcp.items[key] != self._dcp.items[self._keys[name]]:
                    shape = self.weights[name].shape
                    found[name][state] = _unflattened(self._dcp.tensor(key), shape)
        for name, states in found.items():
            if any(tensor.shape != self.weights[name].shape for tensor in states.values()):
                raise UnsupportedError(f"the optimizer's states of {name} do not have its shape")
        return {name: proven(own, self.weights[name], name) for name, own in found.items()}

    def _slots(self, name: str) -> list[Slot]:
        """The chunks of a weight show how the ranks had cut it."""
        whole, lead = self.weights[name], stacked_axes(name)
        is_expert = ".experts." in name
        ranks = self.run.expert_tensor_size if is_expert else self.run.size("tensor_model")
        chunk = next(self._dcp.items[self._keys[name]].boxes()).sizes[lead:]
        counts = [length // size for length, size in zip(whole.shape[lead:], chunk, strict=True)]
        cuts = (Cut(axis, n // ranks) for axis, n in enumerate(counts) if n >= ranks > 1)
        cut, slots = next(cuts, None), []
        for index in product(*map(range, whole.shape[:lead])):
            own = whole
            for axis, at in enumerate(index):
                own = own.narrow(axis, at, 1)
            own = own.reshape(*whole.shape[lead:])
            shares = [cut.share(own, rank, ranks) if cut else own for rank in range(ranks)]
            slots.append(Slot(name, index, cut, shares))
        return slots

    async def _place(self, slots: list[Slot], keys: dict[Any, dict[str, str]], ep: int) -> None:
        """`keys` are one optimizer's, by (group, buffer, type, bucket) and state."""
        tp, pp = len(slots[0].shares), self.run.size("pipeline_model")
        # A pipeline stage may have no experts.
        if (groups := len({group for group, *_ in keys})) % (tp * ep) or groups > tp * ep * pp:
            raise UnsupportedError(
                f"the optimizer's buckets are of {groups} ranks, but the run's settings of "
                f"{tp * ep * pp}"
            )
        per_rank = (1 + max(slot.expert or 0 for slot in slots)) // ep
        own = [slot for slot in slots if ep == 1 or (slot.expert or 0) < per_rank]
        order = sorted(
            (k for k in keys if k[0] % (tp * ep) == 0), key=lambda k: (-k[1], -k[0], k[3])
        )
        flats = {
            at: {state: self._dcp.sparse_vector(key) for state, key in keys[at].items()}
            for at in keys
        }
        buckets = []
        for at in order:
            starts = [box.offsets[0] for box in self._dcp.items[keys[at][MASTER]].boxes()]
            aligned = [start for start in starts if start % ALIGNMENT == 0]
            buckets.append(Bucket(flats[at][MASTER], DTYPES[at[2]], aligned, at[0]))
        found = await find_places(own, buckets, self.run.has_fused_norms)
        places = {(slot.key, slot.index): place for slot, place in found.items()}
        for slot in slots:
            rank, local = divmod(slot.expert or 0, per_rank) if ep > 1 else (0, 0)
            bucket, offset = places[slot.key, (*slot.index[:-1], local) if ep > 1 else slot.index]
            group, *rest = order[bucket]
            fill(slot, offset, [flats[(group + rank * tp + n, *rest)] for n in range(tp)])

    async def _bucket_states(self) -> dict[str, States]:
        chains: dict[int, dict[Any, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for key, item in self._dcp.items.items():
            if (m := _BUCKET.fullmatch(key)) and item.dtype is not None:
                chains[int(m[1] or 0)][int(m[2]), int(m[3]), m[4], int(m[5])][m[6]] = key
        if not chains:
            return {}
        slots = [s for name in self.weights if not BUFFERS.search(name) for s in self._slots(name)]
        if len(chains) == 1:
            await self._place(slots, chains[0], 1)
        else:
            await self._place([slot for slot in slots if slot.expert is None], chains[0], 1)
            experts = [slot for slot in slots if slot.expert is not None]
            await self._place(experts, chains[1], self.run.size("expert_model"))
        return states_by_key(slots)

    async def states(self) -> dict[str, States]:
        """Raises `UnsupportedError` if only the weights can be had."""
        keys = [key for key in self._dcp.items if _OPTIMIZER.match(key)]
        settings = await self._dcp.load(key for key in keys if ".optimizer/shard_" in key)
        common = self.run.common
        trees = [common.get("optimizer"), common.get("optimizer_states"), *settings.values()]
        note_settings(self.run, trees)
        found = self._named_states() or await self._bucket_states()
        if keys and not (found and self.run.groups):
            raise UnsupportedError(f"the optimizer's layout is not known: it has {keys[0]:.200}")
        return found


async def _require_backend(folder: Folder) -> None:
    backend = (await read_json(*folder.require([BACKEND_FILE]))).get("sharded_backend")
    if backend != "torch_dist":
        raise UnsupportedError(
            f"{folder.location} is in Megatron's format {backend!r:.40}; only torch_dist and "
            "torch are read, so load it in Megatron and save it with --ckpt-format torch_dist"
        )


async def open_dist(folder: Folder, reader: Reader) -> Dist:
    if not is_dcp(folder):
        await _require_backend(folder)
    dcp = await read_dcp(folder, reader)
    await _require_backend(folder)
    if COMMON_KEY in dcp.items:
        (common,) = (await dcp.load([COMMON_KEY]))[COMMON_KEY]
    elif COMMON_FILE in folder.files:
        common = (await reader.open(folder.files[COMMON_FILE], scalars=True)).tree
    else:
        raise MissingFilesError(folder.location, [COMMON_FILE])
    run = await read_run(folder, common, reader)
    run.dcp = dcp
    return Dist(dcp, run)
