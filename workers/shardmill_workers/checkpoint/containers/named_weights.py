"""A training state of nothing but named tensors."""

import re
from collections.abc import Container, Mapping

from shardmill_workers.checkpoint.state import WEIGHT, Naming, Parameter, Role, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor

_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|\w*inv_freq|freqs_cis|masked_bias|\w*_extra_state|expert_bias"
    r"|e_score_correction_bias|tokens_per_expert)$"
)
_TITAN_NAME = "tok_embeddings.weight"


def _role(name: str, tensor: Tensor) -> Role:
    """State dicts do not say which entries are buffers."""
    is_weight = tensor.dtype.is_float or name.endswith(".weight")
    return "trained" if is_weight and not _BUFFER.search(name) else "buffer"


def naming_of(names: Container[str]) -> Naming:
    return "titan" if _TITAN_NAME in names else "own"


def weights_only(tensors: Mapping[str, Tensor], aliases: dict[str, str]) -> TrainingState:
    parameters = [
        Parameter(name, {WEIGHT: tensor}, role=_role(name, tensor))
        for name, tensor in tensors.items()
        if name not in aliases
    ]
    return TrainingState(parameters, aliases, naming=naming_of(tensors))
