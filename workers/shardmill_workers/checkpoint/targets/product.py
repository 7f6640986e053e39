"""What a target gives back."""

from dataclasses import dataclass, field
from typing import Any

from shardmill_workers.transfer.content import Constant
from shardmill_workers.transfer.outputs import Output


@dataclass
class Product:
    outputs: list[Output]
    markers: list[str]
    """The files without which the consumer loads nothing. They appear last, in this order."""
    pointer: str | None = None
    """The file beside the output that must name it."""
    result: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    def add_marker(self, name: str, data: bytes) -> None:
        self.outputs.append(Output(name, [Constant(data)]))
        self.markers.append(name)
