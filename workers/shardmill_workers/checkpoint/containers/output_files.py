"""What a framework's writer gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.transfer.content import Constant, Content
from shardmill_workers.transfer.outputs import Output


@dataclass
class OutputFiles:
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
    """The outputs that are a framework's own files, and hold no tensors of the state."""
    bundle: Literal["run", "model"] | None = None
    """Which of the files beside the source are still to be brought along."""
    advice: dict[str, Any] = field(default_factory=dict)
    """The fields of the result that name its location. The record, which moves along, has none."""
    holds: TrainingState | None = None
    """What reading it back gives, if that is not the state that the writer was given."""

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    def add_marker(self, name: str, data: bytes) -> None:
        self.outputs.append(Output(name, [Constant(data)]))
        self.markers.append(name)

    def add_side_file(self, name: str, content: Content) -> None:
        self.side_files.append(output := Output(name, [content]))
        self.outputs.append(output)

    def move_into(self, folder: str) -> None:
        for output in self.outputs:
            output.name = f"{folder}/{output.name}"
        self.markers = [f"{folder}/{marker}" for marker in self.markers]
        self.rivals = [f"{folder}/{rival}" for rival in self.rivals]

    def take(self, other: "OutputFiles") -> None:
        self.outputs += other.outputs
        self.markers += other.markers
        self.rivals += other.rivals
        self.side_files += other.side_files
