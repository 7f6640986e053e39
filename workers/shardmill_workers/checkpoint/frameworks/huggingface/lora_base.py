"""Finds the model that `--merge-lora` adds an adapter into."""

from dataclasses import replace

from shardmill_workers.checkpoint.containers.folder import Folder, blame_file
from shardmill_workers.checkpoint.containers.model_files import (
    ModelFiles,
    find_model_files,
    find_weights,
    place_of,
)
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.adapter_config import AdapterConfig
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import PeftRun, base_name
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import holds_weights
from shardmill_workers.checkpoint.frameworks.huggingface.fitting import with_parameters
from shardmill_workers.checkpoint.frameworks.huggingface.reading import read_weights
from shardmill_workers.checkpoint.frameworks.interface import Source, Wanted
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import ShardmillError, UnsupportedError
from shardmill_workers.storage import locations

_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The ways to initialize an adapter that leave its base as it was."""


async def _stated_base(config: AdapterConfig) -> str:
    if config.base is None:
        raise ShardmillError(f"{config.file.location} names no base model; give it with --model")
    return await place_of(config.base, config.values.get("revision"))


async def _model_files(source: Source, config: AdapterConfig, is_given: bool) -> ModelFiles:
    """A tokenizer beside the adapter has the tokens that were added, so it comes first."""
    own = source.model_files
    assert own is not None
    if own.config is not None:
        return own if not is_given else await own.under(source.model_folder)
    try:
        return await (await find_model_files(await _stated_base(config))).under(own.origin)
    except ShardmillError as error:
        if config.base is None:
            raise
        raise type(error)(
            f"{error}; that is the base which {config.file.location} names, so give --model"
        ) from None


async def _read_base(place: str, request: ConvertRequest, reader: Reader) -> TrainingState:
    folder = await Folder.read(await find_weights(place))
    if request.overwrite and locations.is_within(
        locations.resolve(folder.location), locations.resolve(request.destination)
    ):
        raise ShardmillError(f"the destination holds the base model {place}; choose another")
    if holds_weights(folder):
        with blame_file(folder.location):
            if not (state := (await read_weights(folder, reader, Wanted(False))).state).is_adapter:
                return state
    raise ShardmillError(f"{place} has no weights to merge into; give the base model with --model")


async def find_base(
    source: Source, run: PeftRun, config: AdapterConfig, request: ConvertRequest, reader: Reader
) -> tuple[TrainingState, ModelFiles]:
    """The checkpoint's own frozen weights, or else those of `--model` or of the config's base."""
    files = await _model_files(source, config, bool(request.model))
    if run.has_base:
        named = {base_name(name): parameter for name, parameter in run.base.items()}
        state = with_parameters(TrainingState([]), named)
    elif (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{config.file.location} has init_lora_weights {start!s:.40}, which changed the base "
            "that the adapter fits; merge from a checkpoint that holds the frozen weights"
        )
    else:
        state = await _read_base(request.model or await _stated_base(config), request, reader)
        source.state.signature.extend(state.signature)
    return replace(state, config=files.config, left_out=run.left_out), files
