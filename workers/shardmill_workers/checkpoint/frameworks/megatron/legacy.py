"""Reads `--ckpt-format torch`: a folder for each model-parallel rank, with its slices."""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, product
from typing import Any, NamedTuple

from shardmill_workers.checkpoint.architectures.megatron_names import (
    EMBEDDING,
    EXPERTS,
    core_names,
    has_latent_attention,
    spellings,
)
from shardmill_workers.checkpoint.containers.folder import Folder, MissingFilesError
from shardmill_workers.checkpoint.containers.torch_file import Reader, TorchFile
from shardmill_workers.checkpoint.frameworks.megatron.assembly import (
    States,
    note_settings,
    states_by_key,
)
from shardmill_workers.checkpoint.frameworks.megatron.buckets import (
    MASTER,
    Bucket,
    fill,
    find_places,
)
from shardmill_workers.checkpoint.frameworks.megatron.file_names import RANK_FOLDER
from shardmill_workers.checkpoint.frameworks.megatron.run_settings import (
    RunSettings,
    saved_arguments,
    values_of,
)
from shardmill_workers.checkpoint.frameworks.megatron.slots import (
    BUFFERS,
    Cut,
    Slot,
    restacked,
)
from shardmill_workers.checkpoint.state import STEP
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.concurrency import map_bounded
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.formats.dtypes import DTYPES
from shardmill_workers.formats.torch_pickle import as_view

MODEL_FILE, OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"
_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_LOCAL_EXPERT = re.compile(r"\.experts\.local_experts\.(?P<expert>\d+)\.(?P<rest>.*)")
_GROUPED_EXPERT = re.compile(r"\.experts\.(?P<rest>linear_fc\d\.(?:weight|bias))(?P<expert>\d+)")
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|eh_proj|linear_(qkv|fc1|q_proj|k?[qv]_up_proj))\.(weight|bias)$"
)
_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")
_COPIES_DIFFER = (
    "the ranks' copies of {names} differ: they drifted apart, or the tensor is cut in a way that "
    "is not known; load it in Megatron and save it with --ckpt-format torch_dist"
)


class Rank(NamedTuple):
    tp: int
    pp: int
    ep: int


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Models from before Megatron-core nest their state dicts."""
    for key, value in tree.items():
        if isinstance(value, dict) and "_extra_state" not in key:
            yield from _flattened(value, f"{prefix}{key}.")
        elif as_view(value) and "_extra_state" not in key:
            yield prefix + key, value


def _ranks(files: Iterable[TorchFile]) -> list[dict[str, Any]]:
    return [
        {
            "mp": number,
            "dp": 0,
            "file": "/".join(file.location.split("/")[-2:]),
            "bytes": file.info.size,
            "elements": sum(stored.count for stored in file.storages.values()),
            "padding": 0,
        }
        for number, file in enumerate(files)
    ]


class Legacy:
    def __init__(
        self,
        run: RunSettings,
        files: dict[Rank, TorchFile],
        folders: dict[Rank, Folder],
        reader: Reader,
    ) -> None:
        self.run, self.files, self._folders, self._reader = run, files, folders, reader
        self.signature = [file.signature for file in files.values()]
        self.facts = {"layout": "torch", "ranks": _ranks(files.values())}
        self.left_out = ["the RNG state"] * ("rng_state" in run.common)
        self._tp, self._pp, self._ep = (size + 1 for size in max(files))
        self._slots: dict[tuple[str, tuple[int, ...]], Slot] = {}
        self._held: dict[tuple[int, int, int], list[Slot]] = {}
        """By virtual stage, pipeline and expert rank, as they were registered."""
        if run.arguments["num_experts"] and run.expert_tensor_size != self._tp:
            raise UnsupportedError(
                "its experts have a tensor-parallel size of their own, which this format does "
                "not save rightly; save it with --ckpt-format torch_dist"
            )
        self._stages = [key for key in run.common if re.fullmatch(r"model\d*", str(key))]
        layers = 0
        for stage, pp in product(range(len(self._stages)), range(self._pp)):
            layers += max(self._read_stage(stage, pp, ep, layers) for ep in range(self._ep))
        tensors: dict[str, list[Any]] = {}
        for (key, index), slot in self._slots.items():
            first, *others = slot.shares
            whole = (
                slot.joined(slot.shares)
                if slot.cut
                else first.equal_to(others, (_COPIES_DIFFER, key))
            )
            tensors.setdefault(key, []).append((index, whole))
        self.weights = {key: restacked(own) for key, own in tensors.items()}

    def _cut(self, key: str, share: Tensor) -> Cut | None:
        a = self.run.arguments
        if match := re.search(r"linear_(q|kv)_down_proj\.weight$", key):
            rows = (
                a["q_lora_rank"]
                if match[1] == "q"
                else a["kv_lora_rank"] + a["qk_pos_emb_head_dim"]
            )
            return None if share.shape[0] == rows else Cut(0)
        if _BY_ROWS.search(key):
            is_gated = "linear_fc1" in key and (a["swiglu"] or a["quick_geglu"])
            return Cut(0, 2 if is_gated else 1)
        return Cut(1) if _BY_COLUMNS.search(key) else None

    def _identity(
        self, name: str, first_layer: int, ep: int, is_latent: bool
    ) -> tuple[str, tuple[int, ...]]:
        """Its key and index in `torch_dist`."""
        a, index = self.run.arguments, []
        is_tied = not a["untie_embeddings_and_output_weights"] and name == "output_layer.weight"
        if is_tied or name.startswith("word_embeddings_for_head"):
            return EMBEDDING, ()
        if match := _LAYER.fullmatch(spellings(name, is_latent)[0]):
            layer = first_layer + int(match[1])
            is_stacked = a["moe_layer_freq"] == 1
            name = f"decoder.layers.{'' if is_stacked else f'{layer}.'}{match[2]}"
            index += [layer] * is_stacked
        if match := _LOCAL_EXPERT.search(name) or _GROUPED_EXPERT.search(name):
            name = name[: match.start()] + EXPERTS + match["rest"]
            index.append(ep * a["num_experts"] // self._ep + int(match["expert"]))
        elif ".experts." in name:
            raise UnsupportedError(f"the experts in {name} are in a layout that is not known")
        return name, tuple(index)

    def _read_stage(self, stage: int, pp: int, ep: int, first_layer: int) -> int:
        """Returns the count of its layers."""
        files = [self.files[Rank(tp, pp, ep)] for tp in range(self._tp)]
        trees = [dict(_flattened(file.tree[self._stages[stage]])) for file in files]
        names, held = core_names(trees[0]), self._held.setdefault((stage, pp, ep), [])
        is_latent = has_latent_attention(names)
        for saved, name in names.items():
            key, index = self._identity(name, first_layer, ep, is_latent)
            if (key, index) not in self._slots:
                pairs = zip(files, trees, strict=True)
                shares = [file.required_tensor(tree[saved]) for file, tree in pairs]
                self._slots[key, index] = Slot(key, index, self._cut(key, shares[0]), shares)
            if not BUFFERS.search(key):
                held.append(self._slots[key, index])
        return len({match[1] for name in names.values() if (match := _LAYER.fullmatch(name))})

    def _chain(self, pp: int, ep: int, stages: range, chain: int) -> list[Slot]:
        """With expert parallelism, the experts have the second optimizer to themselves."""
        held = (slot for stage in stages for slot in self._held[stage, pp, ep])
        return [slot for slot in held if self._ep == 1 or (slot.expert is not None) == chain]

    def _place_plain(self, pp: int, ep: int, chain: int) -> None:
        """Its states go by position: group by group, and in each in the order of registration."""
        files = [self.files[Rank(tp, pp, ep)] for tp in range(self._tp)]
        chains = [file.tree["optimizer"] for file in files]
        trees = [own[chain] if isinstance(own, list) else own for own in chains]
        held = self._chain(pp, ep, range(len(self._stages)), chain)
        (groups,) = values_of(trees[0], "param_groups")
        for number, group in enumerate(groups):
            decays = bool(group.get("wd_mult", 1))
            own = [s for s in held if (len(s.shares[0].shape) > 1) == decays]
            if not group["params"]:
                continue
            if len(own) != len(group["params"]):
                raise UnsupportedError("its optimizer's groups are not those of Megatron's rules")
            for place, (slot, position) in enumerate(zip(own, group["params"], strict=True)):
                found: list[States] = []
                for file, tree in zip(files, trees, strict=True):
                    saved = dict(next(values_of(tree, "state"))[position])
                    if masters := tree.get("fp32_from_fp16_params"):
                        saved[MASTER] = masters[number][place]
                    found.append(
                        {s: file.required_tensor(v) for s, v in saved.items() if s != STEP}
                    )
                if any(t.shape != slot.shares[0].shape for own in found for t in own.values()):
                    raise UnsupportedError(f"its optimizer's states do not fit {slot.title}")
                slot.states = {state: [own[state] for own in found] for state in found[0]}

    async def _place_flat(self, pp: int, ep: int, chain: int, files: list[TorchFile]) -> None:
        trees = [file.tree[chain] if isinstance(file.tree, list) else file.tree for file in files]
        if not all(tree.get("buckets_coalesced") for tree in trees):
            raise UnsupportedError(f"{files[0].location} is in a layout that is not known")
        stages = (range(stage, stage + 1) for stage in range(len(self._stages)))
        held = filter(None, (self._chain(pp, ep, stage, chain) for stage in stages))
        for buffer, slots in reversed(list(enumerate(held))):
            (dtypes,) = trees[0][buffer]
            flats = [
                {s: t for s, v in tree[buffer][dtypes].items() if (t := file.tensor(v))}
                for file, tree in zip(files, trees, strict=True)
            ]
            likely = list(accumulate((s.shares[0].numel for s in reversed(slots)), initial=0))
            bucket = Bucket(flats[0][MASTER], DTYPES[dtypes[0].name], likely, is_joined=True)
            places = await find_places(slots, [bucket], self.run.has_fused_norms)
            for slot, place in places.items():
                fill(slot, place.offset, flats)

    async def states(self) -> dict[str, States]:
        """Raises `UnsupportedError` if only the weights can be had."""
        note_settings(self.run, [file.tree.get("optimizer") for file in self.files.values()])
        if not self.run.groups:
            return {}
        flat = {}
        if self.run.saved.get("use_distributed_optimizer"):
            infos = [folder.require([OPTIMIZER_FILE])[0] for folder in self._folders.values()]
            flat = dict(zip(self._folders, await self._reader.open_all(infos), strict=True))
        # Backwards, so that a tied embedding keeps the states of the first stage.
        for pp, ep in product(reversed(range(self._pp)), range(self._ep)):
            for chain in range(ep > 0, 1 + (self._ep > 1)):
                if not self._chain(pp, ep, range(len(self._stages)), chain):
                    continue
                if flat:
                    files = [flat[Rank(tp, pp, ep)] for tp in range(self._tp)]
                    await self._place_flat(pp, ep, chain, files)
                else:
                    self._place_plain(pp, ep, chain)
        return states_by_key(self._slots.values())


def _folder_name(rank: Rank, run: RunSettings) -> str:
    pp = f"_{rank.pp:03}" if run.size("pipeline_model") > 1 else ""
    return f"mp_rank_{rank.tp:02}{pp}{f'_{rank.ep:03}' if run.size('expert_model') > 1 else ''}"


async def open_legacy(folder: Folder, reader: Reader) -> Legacy:
    names = sorted(filter(RANK_FOLDER.fullmatch, folder.folders))
    below = dict(zip(names, await map_bounded(folder.below, names, 16), strict=True))
    whole = [name for name in names if MODEL_FILE in below[name].files]
    if not whole:
        raise MissingFilesError(folder.location, [f"{name}/{MODEL_FILE}" for name in names])
    infos = [below[name].files[MODEL_FILE] for name in whole]
    files = dict(zip(whole, await reader.open_all(infos), strict=True))
    common = files[whole[0]].tree
    run = RunSettings(common, saved_arguments(common))
    if not run.saved:
        raise UnsupportedError(f"{infos[0].location} has no args, which say how it is cut")
    if (version := common.get("checkpoint_version", 0)) < 2:
        raise UnsupportedError(f"{infos[0].location} is of version {version}; 2 and 3 are read")
    sizes = [run.size(f"{kind}_model") for kind in ("tensor", "pipeline", "expert")]
    if sizes[0] * sizes[1] * sizes[2] > 1 << 20:
        raise ValueError("its arguments describe over a million ranks")
    ranks = {(rank := Rank(*at)): _folder_name(rank, run) for at in product(*map(range, sizes))}
    if missing := [f"{name}/{MODEL_FILE}" for name in ranks.values() if name not in files]:
        raise MissingFilesError(folder.location, missing)
    if odd := [f for f in files.values() if f.tree.get("iteration") != common.get("iteration")]:
        raise ValueError(f"{odd[0].location} is of another iteration than {infos[0].location}")
    folders = {rank: below[name] for rank, name in ranks.items()}
    return Legacy(run, {rank: files[name] for rank, name in ranks.items()}, folders, reader)
