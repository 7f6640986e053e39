"""Lazy tensors: one algebra of views, lowered once into `transfer`'s recipes."""

from shardmill_workers.checkpoint.tensor.views import (
    Tensor,
    assemble,
    concatenate,
    join_parts,
    stack,
    zeros,
)

__all__ = ["Tensor", "assemble", "concatenate", "join_parts", "stack", "zeros"]
