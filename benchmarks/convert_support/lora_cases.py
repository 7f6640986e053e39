"""A LoRA run under stage 3: every rank's model states hold a piece of each frozen tensor."""

import json
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import pad

from benchmarks.convert_support.patterned import STATES, optimizer_file, shard_path
from benchmarks.harness import data_folder

PREFIX = "base_model.model."
_RANK, _ALPHA = 8, 16
_DEVICES = 8
_CONFIG = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16",
    "vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 78,
    "num_attention_heads": 8, "num_key_value_heads": 8, "tie_word_embeddings": False,
}  # fmt: skip
Named = dict[str, torch.Tensor]


def llama_shapes(config: dict) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for name in "qkvo":
            yield f"{layer}.self_attn.{name}_proj.weight", (hidden, hidden)
        yield f"{layer}.mlp.gate_proj.weight", (wide, hidden)
        yield f"{layer}.mlp.up_proj.weight", (wide, hidden)
        yield f"{layer}.mlp.down_proj.weight", (hidden, wide)
        yield f"{layer}.input_layernorm.weight", (hidden,)
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
    yield "model.norm.weight", (hidden,)
    yield "lm_head.weight", (config["vocab_size"], hidden)


@cache
def tensors() -> tuple[Named, Named]:
    """705 frozen ones, and an adapter on every linear layer, as peft names them."""
    torch.manual_seed(0)
    frozen, trained = {}, {}
    for name, shape in llama_shapes(_CONFIG):
        layer = PREFIX + name.removesuffix(".weight")
        if layer.endswith("_proj"):
            trained[f"{layer}.lora_A.default.weight"] = torch.randn(_RANK, shape[1])
            trained[f"{layer}.lora_B.default.weight"] = torch.randn(shape[0], _RANK)
            layer += ".base_layer"
        frozen[f"{layer}.weight"] = torch.randn(shape).bfloat16()
    return frozen, trained


def merged() -> Iterator[tuple[str, torch.Tensor]]:
    frozen, trained = tensors()
    for name, weight in frozen.items():
        layer, is_adapted, _ = name.partition(".base_layer.")
        if is_adapted:
            down, up = (trained[f"{layer}.lora_{side}.default.weight"].double() for side in "AB")
            weight = (weight + up @ down * (_ALPHA / _RANK)).float().bfloat16()
        yield name.removeprefix(PREFIX).replace(".base_layer", ""), weight


def pieces(named: Named, ranks: int) -> Named:
    """Row i of each is rank i's piece."""
    return {n: pad(t.flatten(), (0, -t.numel() % ranks)).view(ranks, -1) for n, t in named.items()}


def model_states_path(tag: Path, rank: int) -> Path:
    return tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def lora_run(ranks: int) -> Path:
    """The tag folder. The configs of the model and the adapter lie beside it."""
    run, (frozen, trained) = data_folder(f"lora-{ranks}"), tensors()
    tag = run / "global_step1"
    if (run / "latest").exists():
        return tag
    tag.mkdir(exist_ok=True)
    fragments = pieces(frozen, ranks)
    flat = torch.cat(list(pieces(trained, ranks).values()), dim=1)
    tree = {
        "module": OrderedDict((n, t.new_empty(0)) for n, t in (frozen | trained).items()),
        "param_shapes": [{name: tensor.shape for name, tensor in trained.items()}],
        "frozen_param_shapes": {name: tensor.shape for name, tensor in frozen.items()},
        "dp_world_size": ranks,
        "mp_world_size": 1,
        "global_steps": 1,
        "ds_config": {"zero_optimization": {"stage": 3}},
        "ds_version": "0.20.3",
    }
    for rank in range(ranks):
        states = {state: flat[rank].clone() for state in STATES}
        torch.save(optimizer_file(states, ranks), shard_path(tag, rank))
        own = {name: table[rank].clone() for name, table in fragments.items()}
        # A real pickle names its GPU, so a node's ranks all have different ones.
        own = {"frozen_param_fragments": own, "device": f"cuda:{rank % _DEVICES}"}
        torch.save(tree | own, model_states_path(tag, rank))
    adapter = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _ALPHA, "target_modules": ".*_proj"}
    (run / "adapter_config.json").write_text(json.dumps(adapter))
    (run / "config.json").write_text(json.dumps(_CONFIG))
    (run / "latest").write_text(tag.name)
    return tag
