"""Restore a model and its optimizer under FSDP from a DCP folder, and save them whole.

torchrun --nproc-per-node 2 load_dcp.py CASE_FOLDER DCP_FOLDER OUT.pt
"""

import sys
from argparse import Namespace
from pathlib import Path

import make_checkpoint as made
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main():
    case, folder, out = map(Path, sys.argv[1:])
    options = Namespace(**made.read_metadata(case)["options"])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(made.build_model(options), mesh=mesh)
    params = list(model.parameters())
    groups = [{"params": params[first :: options.groups]} for first in range(options.groups)]
    optimizer = torch.optim.AdamW(groups)

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )

    tensors = {}
    for name, param in model.named_parameters():
        tensors[name, "fp32"] = param.detach().full_tensor()
        tensors |= {(name, key): optimizer.state[param][key].full_tensor() for key in made.ADAM}
    steps = {state["step"].item() for state in optimizer.state.values()}
    settings = [[group["lr"], group["weight_decay"]] for group in optimizer.param_groups]
    if dist.get_rank() == 0:
        torch.save((tensors, steps, settings), out)
    dist.barrier()


if __name__ == "__main__":
    main()
