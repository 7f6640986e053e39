"""Writes ZeRO checkpoints of any size with torch alone, following DeepSpeed's writer.

For what a CPU cannot run: hundreds of ranks, Megatron's tensor parallelism, apex's FusedAdam.
"""

import math

import torch
from torch.nn.functional import pad

STATES = ("fp32", "exp_avg", "exp_avg_sq")
STEP = 7


def random_state(shapes, seed=0):
    """By (name, state)."""
    generator = torch.Generator().manual_seed(seed)
    return {
        (name, state): torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
        for state in STATES
    }


def _flat_partitions(tensors, dp):
    vector = torch.cat([tensor.flatten() for tensor in tensors])
    return pad(vector, (0, -len(vector) % (2 * dp))).view(dp, -1)


def _stage3_partitions(tensors, dp):
    return torch.cat([pad(t.flatten(), (0, -t.numel() % dp)).view(dp, -1) for t in tensors], dim=1)


def _paddings(total, partition, dp, old_padding):
    if old_padding:
        return [0] * (dp - 1) + [partition * dp - total]
    return [min(partition, max(0, (rank + 1) * partition - total)) for rank in range(dp)]


def write_zero(
    folder,
    state,
    groups,
    dp,
    stage=2,
    *,
    old_padding=False,
    step_in_group=False,
    mp=(0, 1),
    **model_states,
):
    """`groups` lists each group's names; `mp` is this model-parallel rank and their number."""
    folder.mkdir(parents=True, exist_ok=True)
    cut = _stage3_partitions if stage == 3 else _flat_partitions
    tables = [{s: cut([state[name, s] for name in names], dp) for s in STATES} for names in groups]
    shapes = [{name: state[name, "fp32"].shape for name in names} for names in groups]
    paddings = [
        _paddings(sum(map(math.prod, own.values())), table["fp32"].shape[1], dp, old_padding)
        for own, table in zip(shapes, tables, strict=True)
    ]
    config = {"train_batch_size": 4 * dp, "zero_optimization": {"stage": stage}}
    common = {"ds_config": config, "ds_version": "0.14.4" if old_padding else "0.20.3"}
    for rank in range(dp):
        step = {"step": STEP} if step_in_group else {}
        inner = {
            "state": {
                index: {s: table[s][rank].clone() for s in STATES[1:]}
                | ({} if step else {"step": torch.tensor(float(STEP))})
                for index, table in enumerate(tables)
            },
            "param_groups": [{"lr": 0.1, **step, "params": [i]} for i in range(len(groups))],
        }
        weights = [table["fp32"][rank] for table in tables]
        if stage == 3:
            saved = {
                "partition_count": dp,
                "optimizer_state_dict": inner,
                "fp32_flat_groups": [weight.clone() for weight in weights],
            }
        else:
            own = [padding[rank] for padding in paddings]
            saved = {
                "partition_count": [dp] * len(groups),
                "base_optimizer_state": inner,
                "group_paddings": own,
                # A negative length counts from the end here, just as it did in old releases.
                "single_partition_of_fp32_groups": [
                    weight[: len(weight) - n].clone()
                    for weight, n in zip(weights, own, strict=True)
                ],
            }
        saved |= {"zero_stage": stage, "ds_version": common["ds_version"]}
        name = f"zero_pp_rank_{rank}_mp_rank_{mp[0]:02d}_optim_states.pt"
        torch.save({"optimizer_state_dict": saved, **common}, folder / name)
    weights = {name: state[name, "fp32"] for names in groups for name in names}
    tree = {
        "module": {n: torch.empty(0) if stage == 3 else w.bfloat16() for n, w in weights.items()},
        "buffer_names": [],
        "param_shapes": shapes,
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "shared_params": {},
        "global_steps": STEP,
        "skipped_steps": 0,
        "dp_world_size": dp,
        "mp_world_size": mp[1],
    }
    name = f"{'zero_pp_rank_0_' if stage == 3 else ''}mp_rank_{mp[0]:02d}_model_states.pt"
    torch.save(tree | common | model_states, folder / name)
    return folder
