"""Finds quantized layers, whose floats are scales or packed codes and must keep their bytes."""

import re

from shardmill_workers.checkpoint.state import Parameter, TrainingState

_BESIDE_WEIGHT = re.compile(
    r"\.weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+|_data|_scale|_shift)$"
)
_MARKS = re.compile(
    r"qweight|qzeros|SCB|W_q|weight_packed|_?weight_qdata|weight_scale(_inv|_2)?"
    r"|\w+_proj_(blocks|scales|scale_inv)"
)


def layer_of(name: str) -> str:
    return _BESIDE_WEIGHT.sub(".weight", name).rpartition(".")[0]


def _is_quantized(parameter: Parameter) -> bool:
    leaf, dtype = parameter.name.rpartition(".")[2], parameter.weight.dtype.name
    return bool(
        dtype.startswith(("float8", "float4"))
        or (dtype in ("int8", "uint8") and leaf in ("weight", "codes"))
        or _MARKS.fullmatch(leaf)
        or _BESIDE_WEIGHT.search(parameter.name)
    )


def quantized_names(state: TrainingState) -> set[str]:
    """All the tensors of the quantized layers but their biases."""
    marked = {p.name for p in state.parameters if _is_quantized(p)}
    if not marked:
        return marked
    layers = set(map(layer_of, marked)) - {""}
    names = (p.name for p in state.parameters if not p.name.endswith("bias"))
    return marked | {name for name in names if layer_of(name) in layers}
