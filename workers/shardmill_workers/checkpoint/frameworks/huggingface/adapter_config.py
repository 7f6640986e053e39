"""`adapter_config.json`: the only place that has an adapter's scale and its base."""

import math
from dataclasses import dataclass
from typing import Any

from shardmill_workers import storage
from shardmill_workers.checkpoint.containers.folder import blame_file, read_json
from shardmill_workers.checkpoint.frameworks.huggingface.file_names import ADAPTER_CONFIG
from shardmill_workers.errors import UnsupportedError
from shardmill_workers.storage import FileInfo, locations
from shardmill_workers.storage.scope import is_allowed

_MOST_MATCH_SECONDS = 1


@dataclass
class AdapterConfig:
    file: FileInfo
    values: dict[str, Any]

    @classmethod
    async def read(cls, folder: str) -> "AdapterConfig | None":
        location = locations.join(folder, ADAPTER_CONFIG)
        file = await storage.stat(location) if is_allowed(location) else None
        return cls(file, await read_json(file)) if file else None

    @property
    def method(self) -> str:
        return str(self.values.get("peft_type", "LORA"))

    @property
    def base(self) -> str | None:
        """A folder or a name on the hub. As in peft, a folder comes first."""
        name = self.values.get("base_model_name_or_path")
        return name if name and isinstance(name, str) else None

    def _for_layer(self, layer: str, patterns: str, otherwise: str) -> Any:
        """The first pattern that matches the end of the layer's name counts."""
        with blame_file(self.file.location, "peft writes it"):
            for pattern, value in (self.values.get(patterns) or {}).items():
                import regex  # unlike `re`, it can give up

                try:
                    if regex.match(rf"(.*\.)?({pattern})$", layer, timeout=_MOST_MATCH_SECONDS):
                        return value
                except (regex.error, TimeoutError) as error:
                    raise ValueError(f"the pattern {pattern!r:.200} fails ({error})") from None
            return self.values[otherwise]

    def require_rank(self, layer: str, rank: int) -> None:
        if (stated := self._for_layer(layer, "rank_pattern", "r")) != rank:
            raise UnsupportedError(
                f"{self.file.location} gives {layer} the rank {stated!s:.20}, but its weights "
                f"have {rank}: it is another adapter's config; put this one's there"
            )

    def scale(self, layer: str, rank: int) -> float:
        self.require_rank(layer, rank)
        alpha = self._for_layer(layer, "alpha_pattern", "lora_alpha")
        with blame_file(self.file.location, "peft writes it"):
            return float(alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank))
