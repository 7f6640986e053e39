"""What a Megatron checkpoint says about its run, wherever its writer keeps that."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.architectures.megatron_arguments import Arguments, normalized
from shardmill_workers.checkpoint.containers.dcp import Dcp
from shardmill_workers.checkpoint.containers.folder import Folder, blame_file
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.tensor.pickled import as_number
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.dtypes import DTYPES, DType
from shardmill_workers.formats.inert import Instance
from shardmill_workers.formats.text import decode_text
from shardmill_workers.sizes import MIB
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.scope import is_allowed

BRIDGE_CONFIG, BRIDGE_STATE = "run_config.yaml", "train_state.pt"
_MOST_YAML_BYTES = 4 * MIB
_EXPONENT = re.compile(r"[-+]?\d+e[-+]?\d+")
"""A number to most writers of YAML, but text to PyYAML."""


@dataclass
class RunSettings:
    common: dict[str, Any]
    """What all ranks share, as it was pickled."""
    saved: dict[str, Any]
    """Its arguments, or its model's config."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    """The optimizer's settings, as Megatron has them."""
    scaler: Any = None
    """fp16's loss scale, as it was pickled."""
    dcp: Dcp | None = None

    def __post_init__(self) -> None:
        self.arguments: Arguments = normalized(self.saved)

    def size(self, kind: str) -> int:
        size = self.saved.get(f"{kind}_parallel_size") or 1
        if type(size) is not int or not 0 < size <= 65_536:
            raise ValueError(f"its {kind}_parallel_size is {size!r:.40}")
        return size

    @property
    def expert_tensor_size(self) -> int:
        is_own = self.saved.get("expert_tensor_parallel_size")
        return self.size("expert_tensor" if is_own else "tensor_model")

    @property
    def has_fused_norms(self) -> bool:
        return self.saved.get("transformer_impl") != "local"

    @property
    def model_dtype(self) -> DType | None:
        names = {"bf16": "bfloat16", "fp16": "float16"}
        return next((DTYPES[name] for key, name in names.items() if self.saved.get(key)), None)


def saved_arguments(common: dict[str, Any]) -> dict[str, Any]:
    saved = common.get("args")
    found = dict(saved.attributes) if isinstance(saved, Instance) else {}
    # Until it renamed the epsilon, its NullTokenizer added the end token after the others.
    if found.get("tokenizer_type") == "NullTokenizer" and "layernorm_epsilon" not in found:
        found["vocab_size"] = found.get("vocab_size") and found["vocab_size"] + 1
    return found


def values_of(tree: Any, key: str) -> Iterator[Any]:
    """Optimizers wrap and chain each other to any depth."""
    if isinstance(tree, dict) and key in tree:
        yield tree[key]
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from values_of(child, key)


async def _read_yaml(file: FileInfo, section: str) -> dict[str, Any]:
    import yaml

    if file.size > _MOST_YAML_BYTES:
        raise DamagedFileError(f"{file.location} is over {_MOST_YAML_BYTES // MIB} MiB")
    text = decode_text(bytes(await storage.read(file)), file.location)
    with blame_file(file.location):
        try:
            found = yaml.safe_load(text)[section]
        except yaml.YAMLError as error:
            raise ValueError(error) from None
        if isinstance(inner := found.get("transformer"), dict):  # Megatron-Bridge's newer configs
            found = inner | {key: value for key, value in found.items() if value is not None}
        return {
            key: float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value
            for key, value in found.items()
        }


async def _core_config(folder: Folder) -> dict[str, Any]:
    """Megatron-Bridge's or NeMo's, which save no arguments."""
    if BRIDGE_CONFIG in folder.files:
        return await _read_yaml(folder.files[BRIDGE_CONFIG], "model")
    nemo = locations.join(locations.parent(folder.location), "context/model.yaml")
    if folder.name == "weights" and is_allowed(nemo) and (file := await storage.stat(nemo)):
        return await _read_yaml(file, "config")
    return {}


async def read_run(folder: Folder, common: dict[str, Any], reader: Reader) -> RunSettings:
    saved = saved_arguments(common) or await _core_config(folder)
    if BRIDGE_STATE in folder.files:
        progress = (await reader.open(folder.files[BRIDGE_STATE], scalars=True)).tree
        common = {"iteration": as_number(progress["step"]), **common}
        saved["consumed_train_samples"] = as_number(progress["consumed_train_samples"])
    if "global_step" in common:  # NeMo's
        common = {"iteration": common["global_step"], **common}
    return RunSettings(common, saved)
