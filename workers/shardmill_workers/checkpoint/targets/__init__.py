"""Targets. Each turns the logical description into output files, and knows no source layout."""

from shardmill_workers.checkpoint.description import Checkpoint
from shardmill_workers.checkpoint.merging import Model
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.targets.dcp import write_dcp
from shardmill_workers.checkpoint.targets.product import Product
from shardmill_workers.checkpoint.targets.universal import write_universal
from shardmill_workers.checkpoint.targets.weights import write_weights


def write_merged(checkpoint: Checkpoint, model: Model, request: ConvertRequest) -> Product:
    """Every format but `zero` is made of whole tensors."""
    write = {"universal": write_universal, "dcp": write_dcp}.get(request.format, write_weights)
    return write(checkpoint, model, request)
