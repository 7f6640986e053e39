"""The model as `save_pretrained` would write it."""

import json
from dataclasses import replace

from shardmill_workers.checkpoint.architectures.translation import as_saved_model
from shardmill_workers.checkpoint.state import TrainingState


def as_published(state: TrainingState, keeps_type: bool) -> TrainingState:
    state = as_saved_model(state)[0]
    parameters = [
        p.viewed(lambda t, p=p: t.cast(p.model_dtype, p.name))  # type: ignore[misc]
        if keeps_type and p.model_dtype
        else p
        for p in state.parameters
    ]
    return replace(state, parameters=parameters, aliases={})


def config_bytes(config: dict[str, object]) -> bytes:
    return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()
