"""One table of cases over all frameworks, and what each must convert to."""

from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

from tests.support.checkpoints import DATA, WEIGHT_STATES


@dataclass(frozen=True)
class Case:
    made_by: str
    """A folder of tests/data, or a script of tests/live with its options."""
    framework: str
    saved: str
    """The folder of the one saved step, below the case's."""
    victim: str
    """A pattern for a file in that folder which holds weights."""
    ranks: int
    """As `inspect` lists them."""
    has_optimizer: bool = True
    has_checksums: bool = True
    is_thorough: bool = False
    """Whether it also gets the slower tests, which one case of each reader does."""
    tied: dict[str, str] = field(default_factory=dict)

    @property
    def is_live(self):
        return " " in self.made_by

    def folder(self, live):
        script, *options = self.made_by.split()
        return live.made(script, *options) if options else DATA / script


def _fsdp(options, saved="checkpoint", victim="__1_0.distcp", **facts):
    return Case(f"make_fsdp {options}", "fsdp", saved, victim, **facts)


def _verl(options, **facts):
    saved = "checkpoint/global_step_3/actor"
    return _fsdp(f"--writer verl {options}", saved, "model_*_rank_1.pt", **facts)


_TRAINER, _TAG = "checkpoint/checkpoint-3", "checkpoint/global_step3"
_MODEL_SHARD = "pytorch_model_fsdp_0/__1_0.distcp"
_TIED = {"lm_head.weight": "model.embed_tokens.weight"}
_ODD = "--model qwen2 --groups 2 --freeze 0.mlp.up --buffers"

CASES = {
    "deepspeed": Case("z2-plain-dp3", "deepspeed", _TAG, "*rank_1_*", 3, is_thorough=True),
    "dcp": _fsdp("--dp 3 --threads 2", ranks=3),
    "dcp-hsdp": _fsdp("--dp 2 --replicas 2 --model mixtral --own-metadata", ranks=4),
    "dcp-tp": _fsdp("--dp 2 --tp 2", ranks=4),
    "dcp-odd": _fsdp(f"--dp 2 --by-columns {_ODD}", ranks=2, tied=_TIED),
    "titan": Case(
        "frameworks/titan-llama-dp2", "fsdp", "checkpoint/step-3", "__1_0.distcp", 2,
        is_thorough=True,
    ),
    "trainer": _fsdp("--writer trainer --dp 2", _TRAINER, _MODEL_SHARD, ranks=2, is_thorough=True),
    "trainer-fsdp1": _fsdp(
        "--writer trainer --dp 3 --fsdp1 --optimizer sgd", _TRAINER, _MODEL_SHARD, ranks=3
    ),
    "trainer-full": _fsdp(
        f"--writer trainer-full --dp 2 {_ODD}", _TRAINER, "pytorch_model_fsdp.bin", ranks=0,
        tied=_TIED, is_thorough=True,
    ),
    "verl": _verl("--dp 3 --model qwen2", ranks=3, tied=_TIED, is_thorough=True),
    "verl-hsdp": _verl("--dp 2 --replicas 2 --by-columns --buffers --freeze embed", ranks=4),
    "verl-fsdp1": _verl("--dp 3 --fsdp1", ranks=3, has_optimizer=False),
    "hf-shards": Case(
        "make_fsdp --writer hf-shards --dp 3", "huggingface", "checkpoint", "shard-00003-*", 0,
        has_optimizer=False, has_checksums=False, is_thorough=True,
    ),
}  # fmt: skip


def true_tensors(folder):
    """By (name, state), with every kind of weight as "fp32"."""
    tensors = load_file(folder / "truth.safetensors").items()
    keys = ((key.rpartition("/"), tensor) for key, tensor in tensors if "/" in key)
    return {(n, "fp32" if state in WEIGHT_STATES else state): t for (n, _, state), t in keys}


def load_dcp(folder):
    """All of it, nested, as torch reads it."""
    tree, planner = {}, _EmptyStateDictLoadPlanner()
    _load_state_dict(tree, FileSystemReader(folder), planner=planner, no_dist=True)
    return tree


def dcp_tensors(tree):
    tensors = {(name, "fp32"): tensor for name, tensor in tree["model"].items()}
    for name, states in tree.get("optimizer", {}).get("state", {}).items():
        tensors |= {(name, k): t for k, t in states.items() if k != "step" and torch.is_tensor(t)}
    return tensors
