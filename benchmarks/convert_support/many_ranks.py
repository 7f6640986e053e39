"""GPT-2 124M with Adam as stage 3 saves it on 256 ranks, with random values."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.harness import data_folder
from tests.support.synthetic import random_state, write_zero

RANKS = 256
_WIDTH = 768
_LAYER = {
    "ln_1": (_WIDTH,),
    "attn.c_attn": (_WIDTH, 3 * _WIDTH),
    "attn.c_proj": (_WIDTH, _WIDTH),
    "ln_2": (_WIDTH,),
    "mlp.c_fc": (_WIDTH, 4 * _WIDTH),
    "mlp.c_proj": (4 * _WIDTH, _WIDTH),
}
_MODULES = {f"h.{n}.{name}": shape for n in range(12) for name, shape in _LAYER.items()}
SHAPES = {
    "transformer.wte.weight": (50257, _WIDTH),
    "transformer.wpe.weight": (1024, _WIDTH),
    **{
        f"transformer.{name}.{kind}": own
        for name, shape in (_MODULES | {"ln_f": (_WIDTH,)}).items()
        for kind, own in (("weight", shape), ("bias", shape[-1:]))
    },
}


def gpt2_on_many_ranks() -> Path:
    tag = data_folder(f"gpt2-z3-dp{RANKS}")
    if not any(tag.glob("*model_states.pt")):
        write_zero(tag, random_state(SHAPES), [list(SHAPES)], RANKS, stage=3)
    return tag


def is_safetensors(folder: Path) -> bool:
    state, found = random_state(SHAPES), load_file(folder / "model.safetensors")
    return all(torch.equal(found[name], state[name, "fp32"]) for name in SHAPES)


def is_stage2(folder: Path, ranks: int) -> bool:
    state, files = random_state(SHAPES), "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    saved = [
        torch.load(folder / files.format(rank), weights_only=False)["optimizer_state_dict"]
        for rank in range(ranks)
    ]
    inner = [one["base_optimizer_state"]["state"][0] for one in saved]
    partitions = {
        "fp32": [one["single_partition_of_fp32_groups"][0] for one in saved],
        **{name: [one[name] for one in inner] for name in ("exp_avg", "exp_avg_sq")},
    }
    for kind, found in partitions.items():
        right = torch.cat([state[name, kind].flatten() for name in SHAPES])
        if not torch.equal(torch.cat(found)[: len(right)], right):
            return False
    return True
