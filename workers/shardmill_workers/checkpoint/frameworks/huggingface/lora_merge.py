"""`--merge-lora`: the whole model, with an adapter added into its weights."""

import json
import re
import struct
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from shardmill_workers.checkpoint.architectures.model import model_of
from shardmill_workers.checkpoint.architectures.prefixes import under_every_name
from shardmill_workers.checkpoint.architectures.quantized import quantized_names
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.frameworks.huggingface.adapter_config import AdapterConfig
from shardmill_workers.checkpoint.frameworks.huggingface.adapter_writing import (
    config_of,
    embeddings_for,
    no_config,
    text_config,
    vocabulary_of,
    without_wrapper,
)
from shardmill_workers.checkpoint.frameworks.huggingface.adapters import (
    Named,
    base_name,
    is_peft_run,
    peft_run,
)
from shardmill_workers.checkpoint.frameworks.huggingface.fitting import (
    Transformers,
    as_one,
    authorities,
    with_parameters,
)
from shardmill_workers.checkpoint.frameworks.huggingface.lora_base import find_base
from shardmill_workers.checkpoint.frameworks.huggingface.lora_sum import lora_sum
from shardmill_workers.checkpoint.frameworks.interface import Source
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import WEIGHT, Parameter, TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.errors import UnsupportedError, name_some
from shardmill_workers.formats.dtypes import FLOAT32
from shardmill_workers.transfer.content import Constant

_FACTOR = re.compile(r"(.*)\.lora_(\w+(?:\.bias)?)(?:\.weight)?")
_NOT_SUMS = re.compile(
    r"alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices"
    r"|use_(?!dora|rslora)\w+|(?!eva|corda|loftq|lora_ga)\w+_config"
)
"""The settings under which an adapter is not simply added to its layers."""
_CONV1D_LAYER = re.compile(r"\.(c_attn|c_proj|c_fc|q_attn)$")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_TASK_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_CLASSIFIER = re.compile(r"(score|classifier|classification_head|qa_outputs)(\.out_proj)?\.weight")
_ONE = Tensor(FLOAT32, (1, 1), Constant(struct.pack("<f", 1)))


def _require_plain_lora(config: AdapterConfig) -> None:
    odd = [key for key, value in config.values.items() if value and _NOT_SUMS.fullmatch(key)]
    if odd or config.method != "LORA":
        raise UnsupportedError(
            f"--merge-lora does not support an adapter with {name_some(odd) or config.method:.200} "
            f"({config.file.location}); export the adapter, and merge it with peft"
        )


def _with_weight(parameter: Parameter, weight: Tensor) -> Parameter:
    """It is still written in the base's type."""
    dtype = parameter.model_dtype or parameter.weight.dtype
    return Parameter(parameter.name, {WEIGHT: weight}, model_dtype=dtype)


def _is_transposed(layer: str, shapes: tuple[Any, Any], config: AdapterConfig, model: Any) -> bool:
    """peft sets `fan_in_fan_out` layer by layer, so the saved one is the last resort."""
    base, update = shapes
    if len(base) != 2 or base[0] != base[1]:
        return bool(base == update[::-1])
    if model.get("model_type") in _CONV1D_MODELS:
        return _CONV1D_LAYER.search(layer) is not None
    is_stated = bool(config.values.get("fan_in_fan_out"))
    return is_stated and model_of(model) is None and not layer.endswith("lm_head")


def _merged_layer(
    layer: str, factors: dict[str, Tensor], named: Named, config: AdapterConfig, model: Any
) -> Named:
    base, is_embedding = named[f"{layer}.weight"], "embedding_A" in factors
    down, up = (factors.pop(("embedding_" if is_embedding else "") + side) for side in "AB")
    scale, lengths = config.scale(layer, down.shape[0]), factors.pop("magnitude_vector", None)
    left, right = up.reshape(*up.shape[:2]), down.reshape(down.shape[0], -1)
    shapes = base.shape, (left.shape[0], right.shape[1])
    if is_embedding or _is_transposed(layer, shapes, config, model):
        if lengths:
            raise UnsupportedError(
                f"--merge-lora does not support DoRA on an embedding or a transposed layer "
                f"({layer}); export the adapter, and merge it with peft"
            )
        left, right = right.permute(1, 0), left.permute(1, 0)
    total = lora_sum(base.weight, left, right, scale, lengths)
    merged = {f"{layer}.weight": _with_weight(base, total)}
    if shift := factors.pop("B.bias", None):
        bias = named[f"{layer}.bias"]
        total = lora_sum(bias.weight, shift.reshape(-1, 1), _ONE, scale)
        merged[f"{layer}.bias"] = _with_weight(bias, total)
    if factors:
        raise ValueError(f"it has an unknown lora_{next(iter(factors))}")
    return merged


def _with_text_setting(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    text = config.get("text_config")
    if not isinstance(text, dict):
        return {**config, key: value}
    return {**config, "text_config": text | {key: value}, **({key: value} if key in config else {})}


def _with_vocabulary(state: TrainingState, named: Named) -> TrainingState:
    """Embeddings that were resized for the run decide."""
    config, rows = state.config or {}, vocabulary_of(named)
    if rows is None or text_config(config).get("vocab_size") in (None, rows):
        return state
    return replace(state, config=_with_text_setting(config, "vocab_size", rows))


async def _with_task_head(
    base: TrainingState, whole: Named, config: AdapterConfig, is_saved: bool
) -> TrainingState | None:
    """A classifier's base is a language model, and its head is in the adapter."""
    model, ending = base.config or {}, _TASK_HEADS.get(str(config.values.get("task_type")))
    rows = [p.shape[0] for name, p in whole.items() if _CLASSIFIER.fullmatch(name)]
    stated = str((model.get("architectures") or [""])[0])
    if not (ending and rows and stated) or "auto_map" in model:
        return None
    name = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", stated) + ending
    model = {**model, "architectures": [name]}
    if len(model.get("id2label") or "01") != rows[0]:
        labels = [f"LABEL_{number}" for number in range(rows[0])]
        model["id2label"] = {str(number): label for number, label in enumerate(labels)}
        model["label2id"] = {label: number for number, label in enumerate(labels)}
    named = under_every_name(base)
    named |= {name: p for name, p in whole.items() if not vocabulary_of({name: p})}
    state = replace(with_parameters(base, named), config=model)
    return await Transformers(model, name, None).live(state, is_saved)


async def _as_adapter_names_it(
    base: TrainingState, needed: Collection[str], is_saved: bool
) -> TrainingState:
    """Under its live names, or under its saved ones, which were the live ones of transformers 4."""
    errors = []
    for authority in authorities(base.config):
        try:
            for fit in (authority.live, authority.saved):
                if under_every_name(state := await fit(base, is_saved)).keys() >= set(needed):
                    return state
        except UnsupportedError as error:
            errors.append(error)
    if errors and "auto_map" not in (base.config or {}):
        raise errors[0]
    return base


async def _retied(
    base: TrainingState, named: Named, whole: Named, is_forced: bool
) -> TrainingState:
    """A weight stays tied only if the adapter did the same under both names."""
    config = base.config or {}
    for name, stored in base.aliases.items():
        pair = named[stored], named[name]
        are_copies = [whole.get(n) and whole[n].weight is named[n].weight for n in (stored, name)]
        if all(are_copies) and (one := await as_one(*pair, name)):
            named[name] = named[stored] = one
        elif is_forced and are_copies[0]:
            named[name] = named[stored]
        elif pair[0].weight is not pair[1].weight and not config.get("is_encoder_decoder"):
            config = _with_text_setting(config, "tie_word_embeddings", False)
            config["tie_word_embeddings"] = False
    return replace(with_parameters(base, named), config=config)


async def _merged(
    base: TrainingState, adapter: Named, config: AdapterConfig, is_saved: bool
) -> TrainingState:
    layers: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    whole: Named = {}
    for key, parameter in adapter.items():
        if match := _FACTOR.fullmatch(key):
            layers[match[1]][match[2]] = parameter.weight
        else:
            whole[base_name(key)] = parameter
    needed = [*whole, *(f"{layer}.weight" for layer in layers)]
    base = _with_vocabulary(base, under_every_name(base))
    base = await _with_task_head(base, whole, config, is_saved) or await _as_adapter_names_it(
        base, needed, is_saved
    )
    named = under_every_name(base)
    if absent := [name for name in needed if name not in named]:
        raise UnsupportedError(
            f"the base has no {name_some(absent)}, which the adapter changes; "
            "give the right base with --model"
        )
    named |= {name: _with_weight(named[name], p.weight) for name, p in whole.items()}
    for layer, factors in layers.items():
        try:
            named |= _merged_layer(layer, factors, named, config, base.config)
        except (ValueError, KeyError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UnsupportedError(
                f"the adapter of {layer} does not fit its base: {cause}"
            ) from None
    state = await _retied(base, named, whole, bool(config.values.get("ensure_weight_tying")))
    return _with_vocabulary(state, named)


async def merge_lora(
    source: Source, request: ConvertRequest, reader: Reader
) -> tuple[TrainingState, TrainingState]:
    """The model, and the heads beside it. The source's `model_files` become the base's."""
    if not is_peft_run(source.state):
        raise UnsupportedError(f"{source.folder.title} has no LoRA adapter to merge (--merge-lora)")
    run = peft_run(source.state, request.strip_prefix)
    if len(run.adapters) > 1:
        raise UnsupportedError(
            f"the checkpoint has the adapters {name_some(sorted(run.adapters))}; export them with "
            "--trainable-only, and give --merge-lora the folder of one"
        )
    (name,) = run.adapters
    if (config := await config_of(source, run, name)) is None:
        raise UnsupportedError(no_config(source, name))
    _require_plain_lora(config)
    source.state.signature.append(json.dumps(config.values, sort_keys=True))
    run = await without_wrapper(source, run, config)
    base, source.model_files = await find_base(source, run, config, request, reader)
    if quantized_names(base) or (base.config or {}).get("quantization_config"):
        raise UnsupportedError(
            "the base is quantized, so nothing can be added to its weights; export the adapter "
            "with --trainable-only, and merge that with an unquantized --model"
        )
    adapter = run.adapters[name]
    if not run.has_base:
        adapter = await embeddings_for(source, run, name, config, reader) | run.base | adapter
        adapter = {key: p for key, p in adapter.items() if ".original_module." not in key}
    return await _merged(base, adapter, config, not run.has_base), run.heads
