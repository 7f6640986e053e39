"""A PEFT run's adapters, as the folder that peft would save."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.prefixes import find_prefix
from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.model_files import find_base_config
from shardmill_workers.checkpoint.containers.named_weights import weights_only
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.safetensors_file import read_safetensors
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.adapter_config import (
    AdapterConfig,
)
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import (
    DEFAULT,
    PEFT_PREFIX,
    Named,
    PeftRun,
    base_name,
    unknown_method,
)
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
)
from shardmill_workers.checkpoint.frameworks.huggingface.fitting import authorities
from shardmill_workers.checkpoint.frameworks.huggingface.weight_files import (
    Export,
    add_file,
    add_side_weights,
    export_of,
)
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError
from shardmill_workers.storage import locations

_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "TRAINABLE_TOKENS")
_VERLS_FOLDER = "lora_adapter"
_LORA_A = re.compile(r"(.*)\.lora_(?:A\.weight|embedding_A)")
_ADAPTERS_OWN = re.compile(r"\.(lora_|ia3_|hada_|lokr_|trainable_tokens_)")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$")
_TARGETED = re.compile(r"(^|\.)(embed_tokens|lm_head)\.base_layer\.")


def vocabulary_of(named: Named) -> int | None:
    rows = (p.shape[0] for name, p in named.items() if _EMBEDDING.search(base_name(name)))
    return next(rows, None)


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return dict(text if isinstance(text, dict) and "vocab_size" in text else config)


async def config_of(source: Source, run: PeftRun, name: str) -> AdapterConfig | None:
    """peft saves each adapter but the default one in a subfolder, and transformers saves one."""
    if not locations.is_safe_relative(name) or "/" in name:
        raise UnsupportedError(f"the adapter's name {name!r:.100} cannot be that of a folder")
    for home in (locations.join(source.folder.location, _VERLS_FOLDER), source.home):
        if name != DEFAULT and (own := await AdapterConfig.read(locations.join(home, name))):
            return own
        if (name == DEFAULT or len(run.adapters) == 1) and (own := await AdapterConfig.read(home)):
            return own
    return None


def no_config(source: Source, name: str) -> str:
    place = source.home if name == DEFAULT else locations.join(source.home, name)
    return (
        f"{place} has no {ADAPTER_CONFIG}, which peft needs beside the adapter, since no "
        "checkpoint records lora_alpha; write the run's own with LoraConfig(...).save_pretrained"
    )


async def _base_config(config: AdapterConfig | None) -> dict[str, Any] | None:
    with suppress(ShardmillError):
        if config and config.base:
            return await find_base_config(config.base, config.values.get("revision"))
    return None


async def without_wrapper(source: Source, run: PeftRun, config: AdapterConfig | None) -> PeftRun:
    """After `add_adapter` or injection, only the model's own names show a wrapper's prefix."""
    if run.may_be_wrapped:
        for authority in authorities(source.state.config or await _base_config(config)):
            names = {*map(base_name, run.base)}
            for own in run.adapters.values():
                names |= {f"{m[1]}.weight" for m in map(_LORA_A.fullmatch, own) if m}
            known = {name for spelling in authority.spellings for name in spelling}
            return run.under(find_prefix(names, known))
    return run


async def _saved_beside(config: AdapterConfig, reader: Reader) -> Named | None:
    """What peft itself saved of the base, which it does for embeddings that were resized."""
    folder = await Folder.read(locations.parent(config.file.location))
    with suppress(KeyError, DamagedFileError):
        saved = await read_safetensors(folder.files[f"{ADAPTER_STEM}.safetensors"], reader)
        return {
            parameter.name.removeprefix(PEFT_PREFIX): parameter
            for parameter in weights_only(saved.tensors, {}).parameters
            if not _ADAPTERS_OWN.search(parameter.name)
        }
    return None


async def embeddings_for(
    source: Source, run: PeftRun, name: str, config: AdapterConfig | None, reader: Reader
) -> Named:
    """The frozen ones that the base's own folder may not have."""
    if not run.has_base and vocabulary_of(run.base):  # peft chose what the checkpoint holds
        return run.base
    if config is None or source.state.is_adapter:
        return {}
    found = {n: p for n, p in run.base.items() if _TARGETED.search(f".{n}")}
    saved = await _saved_beside(config, reader)
    for key, parameter in (saved or {}).items():
        if key in run.base:
            found[key] = run.base[key]
        elif key not in run.adapters[name] and parameter.numel:
            found[key] = parameter
            source.state.signature.append(repr(reader.opened[-1]))
    # peft forgets a resized head if only the embedding has an adapter.
    may_be_resized = config.base and (saved is None or vocabulary_of(saved))
    rows = vocabulary_of(run.base) if may_be_resized else None
    # If the base cannot be asked, too much is better than too little.
    if rows and text_config(await _base_config(config) or {}).get("vocab_size") != rows:
        sized = (n for n, p in run.base.items() if p.shape[:1] == (rows,))
        found |= {n: run.base[n] for n in sized if ".original_module." not in n}
    return found


def _require_fit(config: AdapterConfig, tensors: Named) -> None:
    values = config.values
    if config.method not in _METHODS:
        raise unknown_method(f"{config.file.location} ({config.method:.40})")
    if config.method == "ADALORA" and values.get("rank_pattern"):
        raise UnsupportedError(
            f"{config.file.location} is of an AdaLoRA adapter with pruned ranks, which is not "
            "supported; use the adapter that the run saved with peft"
        )
    if config.method == "LORA" and not (
        values.get("target_parameters") or values.get("use_bdlora")
    ):
        for key, parameter in tensors.items():
            # Fused experts stack a rank for each.
            if (match := _LORA_A.fullmatch(key)) and ".experts" not in key:
                config.require_rank(match[1], parameter.shape[0])


async def add_adapters(
    files: OutputFiles, source: Source, run: PeftRun, request: ConvertRequest, reader: Reader
) -> tuple[Export, PeftRun]:
    """The default adapter, or else the first that was trained, and the others in subfolders."""

    def is_frozen(name: str) -> bool:
        return all(parameter.role != "trained" for parameter in run.adapters[name].values())

    names = sorted(run.adapters, key=lambda name: (name != DEFAULT, is_frozen(name)))
    configs = {name: await config_of(source, run, name) for name in names}
    run, exports = await without_wrapper(source, run, configs[names[0]]), []
    for name, config in configs.items():
        if config is None and (request.bundle or request.format == "hf"):
            raise UnsupportedError(f"{no_config(source, name)}, or use --format safetensors")
        if config and not source.state.is_adapter:
            _require_fit(config, run.adapters[name])
        tensors = run.adapters[name] | run.changed_base(config and config.values.get("bias"))
        tensors = await embeddings_for(source, run, name, config, reader) | tensors
        parameters = [replace(p, name=PEFT_PREFIX + key) for key, p in tensors.items()]
        state = source.state if source.state.is_adapter else TrainingState(parameters)
        exports.append(export_of(state, request))
        folder = "" if name == names[0] else f"{name}/"
        if folder:
            add_side_weights(files, folder + ADAPTER_STEM, exports[-1])
        else:
            add_file(files, ADAPTER_STEM, exports[0], request.format)  # peft reads no shards
        if config:
            files.add_side_file(folder + ADAPTER_CONFIG, reader.whole_file(config.file))
        else:
            files.warnings.append(no_config(source, name))
    files.result["adapters"] = names
    return exports[0], run
