"""What a framework implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.checkpoint.containers.model_files import ModelFiles
from shardmill_workers.checkpoint.containers.output_files import OutputFiles
from shardmill_workers.checkpoint.containers.torch_file import Reader
from shardmill_workers.checkpoint.requests import ConvertRequest
from shardmill_workers.checkpoint.state import TrainingState
from shardmill_workers.checkpoint.tensor import Tensor
from shardmill_workers.formats.dtypes import DType
from shardmill_workers.storage import FileInfo


class Wanted(NamedTuple):
    """What a job needs of a checkpoint. A reader may give more."""

    optimizer: bool = True
    whole_tensors: bool = True
    """False for a format that only cuts each rank's share anew."""
    every_file: bool = False
    """Also open the files that the state does not rest on, to see them whole."""
    dtype: DType | None = None
    """Without the optimizer: the type that the weights will be exported in, if it is known."""
    model_key: str | None = None
    tp_patterns: dict[str, Any] | None = None


class Copy(NamedTuple):
    """A tensor that is saved beside those of the state."""

    name: str
    tensor: Tensor
    master: Tensor | None = None
    """What it is a rounded copy of, if that is known."""


@dataclass
class Source:
    folder: Folder
    state: TrainingState
    home: str
    """The folder whose other files belong to the run: its config, scheduler, tokenizer."""
    own: Collection[str] = ()
    """The entries of `home` that are the checkpoint itself."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields of `inspect`'s result."""
    model_files: ModelFiles | None = None
    """Set for the formats that need them: those of `--model`, or else of `model_folder`."""

    @property
    def model_folder(self) -> str:
        """Where the model's config and tokenizer are, if anywhere."""
        return self.home

    def slices(self) -> tuple[object, dict[str, TrainingState]] | None:
        """For `verify`: how the model is cut, and each model-parallel rank's state by a label."""
        return None

    def copies(self) -> Iterable[Copy]:
        return ()


class Framework(ABC):
    """Every job imports all of these, so a method imports the readers or writers that it needs."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]]
    is_last_resort: ClassVar[bool] = False
    """Whether its files also lie beside the checkpoints of others, which then come first."""

    @abstractmethod
    def detect(self, folder: Folder) -> bool:
        """Whether this is one of its checkpoints, whole or not."""

    @abstractmethod
    async def read(self, folder: Folder, reader: Reader, wanted: Wanted) -> Source:
        """Read metadata, and at most a few samples. `NotReadyError` if files are missing or cut."""

    @abstractmethod
    async def write(self, source: Source, request: ConvertRequest, reader: Reader) -> OutputFiles:
        """Lay out one of `formats`, from any framework's source."""

    def has_keyed_models(self, folder: Folder) -> bool:
        """Whether `read` chooses by `Wanted.model_key`."""
        return False

    async def describe_incomplete(self, folder: Folder) -> dict[str, Any]:
        """What `inspect` can still tell when files are missing."""
        return {}

    async def torch_files(self, folder: Folder) -> list[FileInfo]:
        """What `verify` reads one by one when the checkpoint does not open."""
        return [file for name, file in folder.files.items() if name.endswith(".pt")]
