"""What an export holds whose record names no release, so that `verify` can still judge it."""

from dataclasses import replace

from shardmill_workers.checkpoint.architectures.peft_names import file_key
from shardmill_workers.checkpoint.containers.named_weights import weights_only
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import PEFT_PREFIX
from shardmill_workers.checkpoint.frameworks.huggingface.writing import own_weights
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState


def first_layout(state: TrainingState, request: ConvertRequest, has_adapter: bool) -> OutputFiles:
    """The checkpoint's own names, even in a bundle; or one adapter, with nothing of its base."""
    if not (has_adapter and request.trainable_only):
        export = own_weights(state, request)
        return OutputFiles([], [], holds=weights_only(export.tensors, export.aliases))
    export = own_weights(state, replace(request, trainable_only=False, strip_prefix=None))
    trained = set(state.named("trained"))
    adapter = next(name for name in trained if ".lora_" in name).split(".lora_")[1].split(".")[1]
    tensors = {
        file_key(name[name.index(PEFT_PREFIX) :]): tensor
        for name, tensor in export.untied().tensors.items()
        if name in trained or (file_key(name) != name and f".{adapter}." in f"{name}.")
    }
    return OutputFiles([], [], holds=weights_only(tensors, {}))
