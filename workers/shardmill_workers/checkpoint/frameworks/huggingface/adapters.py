"""The names of a PEFT adapter's file."""

import re
from collections.abc import Collection, Iterable

_LORA = re.compile(r"\.(lora_\w+|trainable_tokens_delta|modules_to_save)\.([^.]+)(?=\.|$)")
_PEFT_PREFIX = "base_model.model."
_MEGATRON = re.compile(
    r"(^|\.)(language_model\.(encoder|transformer|embedding)|decoder\.layers\.\d+\.self_attention)\."
    r"|^\d+\.(self_attention|attention|mlp\.dense_h_to_4h)\.|^tied_modules\.embed\.word_embeddings\."
)


def adapter_names(trained: Collection[str], others: Iterable[str]) -> dict[str, str] | None:
    """The keys of PEFT's adapter file, or None unless the run trained exactly one LoRA adapter."""
    matches = [match for name in trained if (match := _LORA.search(name))]
    is_lora = any(match[1].startswith("lora_") for match in matches)
    if not is_lora or len({match[2] for match in matches}) > 1:
        return None
    if not all(_PEFT_PREFIX in name for name in trained):
        return None
    # An adapter may have frozen halves, and its saved modules buffers.
    own = (
        n for n in others if (m := _LORA.search(n)) and m[2] == matches[0][2] and _PEFT_PREFIX in n
    )
    return {name: _adapter_key(name[name.index(_PEFT_PREFIX) :]) for name in (*trained, *own)}


def _adapter_key(name: str) -> str:
    key = _LORA.sub(lambda match: "" if match[1] == "modules_to_save" else f".{match[1]}", name)
    return key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def are_megatrons(names: Iterable[str]) -> bool:
    return any(map(_MEGATRON.search, names))
