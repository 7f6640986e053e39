"""Megatron's settings as a Hugging Face config."""

from typing import Any

from shardmill_workers.checkpoint.state import TrainingState


def describe(state: TrainingState) -> tuple[TrainingState, dict[str, Any] | None]:
    return state, state.config
