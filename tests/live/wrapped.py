"""Trains a bf16 model under a value head and a checkpointing wrapper, on one rank.

wrapped.py OUT STAGE   writes OUT/run, OUT/saved (by save_pretrained) and OUT/masters.safetensors
"""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def main():
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support.models import TOKENS, WithValueHead, llama

    folder, stage = Path(sys.argv[1]), int(sys.argv[2])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # needs a compiler
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    model = llama(tie_word_embeddings=True, use_cache=False)
    model.config.save_pretrained(folder / "run")
    model.model.norm.weight.requires_grad = False
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    live = WithValueHead(model)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5},
    }
    optimizer = torch.optim.AdamW([p for p in live.parameters() if p.requires_grad], lr=0.01)
    engine = deepspeed.initialize(model=live, optimizer=optimizer, config=config)[0]
    for _ in range(2):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    engine.save_checkpoint(folder / "run")
    if stage:
        named = dict(live.named_parameters())
        master = deepspeed.utils.safe_get_full_fp32_param
        masters = {name: master(p) for name, p in named.items() if p.requires_grad}
        with deepspeed.zero.GatheredParameters(list(named.values())):
            frozen = {name: p.float() for name, p in named.items() if not p.requires_grad}
            model.save_pretrained(folder / "saved")
        save_file(masters | frozen, folder / "masters.safetensors")
    torch.distributed.destroy_process_group()
