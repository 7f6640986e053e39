"""Resume a run by a block of the manual's code, and say how far its next losses are from the truth.

    run_block.py CODE_FILE CASE CONFIG_FOLDER [--dp 2] [--fsdp]

The block runs in its file's folder, with a blank `model`, `optimizer`, `ds_config` and `deepspeed`.
"""

import argparse
import json
import os
from pathlib import Path

import deepspeed
import make_fsdp
import ranks
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM


def resume(o):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = AutoConfig.from_pretrained(o.config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if o.fsdp:
        torch.distributed.fsdp.fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), **make_fsdp.ADAM)
    ds_config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6},
    }
    names = {"model": model, "optimizer": optimizer, "ds_config": ds_config, "deepspeed": deepspeed}
    exec(o.code.read_text(), names)

    truth, error = load_file(o.case / "truth.safetensors"), 0.0
    for ids, expected in zip(truth["next_input_ids"], truth["next_losses"], strict=True):
        logits = names.get("engine", model)(ids[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        error = max(abs(loss.item() - expected.item()), error)
        if o.fsdp:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            names["engine"].backward(loss)
            names["engine"].step()
    if torch.distributed.get_rank() == 0:
        print("\nRESULT", json.dumps(error), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("code", "case", "config"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--fsdp", action="store_true")
    options = parser.parse_args()
    os.chdir(options.code.parent)
    ranks.on_ranks(options.dp, resume, options)
