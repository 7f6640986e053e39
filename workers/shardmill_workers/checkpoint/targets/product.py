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

    rivals: list[str] = field(default_factory=list)
    """Patterns of the files that its consumer would take for a part of it, or prefer to it."""
    side_files: list[Output] = field(default_factory=list)
    """The outputs that are a framework's own files."""

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    def add_marker(self, name: str, data: bytes) -> None:
        self.outputs.append(Output(name, [Constant(data)]))
        self.markers.append(name)
