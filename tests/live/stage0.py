"""Train without ZeRO, save, and write the truth file that make_checkpoint.py would.

stage0.py OUT DTYPE OPTIONS_JSON   (one rank; the options are those of another truth file)
"""

import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import make_checkpoint as made
import torch
from safetensors.torch import save_file


def masters_and_states(engine):
    """For each trained parameter: its master weight and its optimizer's states."""
    wrapper = engine.optimizer
    if not hasattr(wrapper, "fp32_groups"):
        return {p: (p, wrapper.state[p]) for group in wrapper.param_groups for p in group["params"]}
    groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
    pairs = (pair for both in groups for pair in zip(*both, strict=True))
    return {param: (master, wrapper.optimizer.state[master]) for param, master in pairs}


def save(options, engine, _shapes):
    made.train(options, engine, options.steps)
    engine.save_checkpoint(str(options.folder / "checkpoint"))
    trained, truth = masters_and_states(engine), {}
    for name, param in engine.module.named_parameters():
        if param not in trained:
            truth[f"{name}/frozen"] = param
            continue
        master, states = trained[param]
        truth |= {f"{name}/{key}": value for key, value in states.items() if key != "step"}
        truth[f"{name}/fp32"] = master
    truth |= {f"{name}/buffer": buffer for name, buffer in engine.module.named_buffers()}
    truth = {key: tensor.detach().clone() for key, tensor in truth.items()}
    metadata = {
        "options": {k: v for k, v in vars(options).items() if k not in ("mode", "folder")},
        "groups": made.group_settings(engine),
        "next_losses": made.train(options, engine, 3),
    }
    header = {key: json.dumps(value) for key, value in metadata.items()}
    save_file(truth, options.folder / "truth.safetensors", header)


def main():
    folder, dtype, options = sys.argv[1:]
    own = {"mode": "save", "folder": Path(folder), "dtype": dtype, "stage": 0, "dp": 1}
    made.save = save
    with tempfile.TemporaryDirectory() as scratch:
        made.run_rank(0, 1, f"{scratch}/store", Namespace(**json.loads(options) | own))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
