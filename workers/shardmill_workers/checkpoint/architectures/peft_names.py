"""What peft calls an adapter's tensors, in memory and in its file."""

import re

TUNED = re.compile(
    r"\.(lora_(?:[ABE]|embedding_[AB]|magnitude_vector)|ranknum|ia3_l|hada_\w+|lokr_\w+"
    r"|trainable_tokens_(?:delta|original)|modules_to_save)\.(?!weight$|bias$)([^.]+)(?=\.|$)"
)
"""A tensor of a method whose file is its state without the adapter's name, and that name."""
OF_A_FILE = re.compile(r"\.(lora_\w+|ia3_l|hada_\w+|lokr_\w+)(\.weight|\.bias)?$")


def file_key(name: str) -> str:
    key = TUNED.sub(lambda match: "" if match[1] == "modules_to_save" else f".{match[1]}", name)
    return key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
