"""The files of a tag folder, sorted by what their names say."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardmill_workers import storage
from shardmill_workers.errors import DamagedFileError, UnsupportedError
from shardmill_workers.storage import FileInfo, Listing, locations

OPTIMIZER_FILE = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERT_FILE = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_NAMES_SHOWN = 8
_GATHER = (
    "gather the files of every rank from every node, or use an earlier checkpoint "
    "(--tag newest-complete)"
)


def name_some(names: Iterable[str], most: int = _NAMES_SHOWN) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


class MissingFilesError(DamagedFileError):
    """Each name may be followed by a remark in brackets."""

    def __init__(self, folder: str, names: Sequence[str], remedy: str = _GATHER) -> None:
        super().__init__(f"{folder} lacks {name_some(names)}; {remedy}")
        self.files = [name.partition(" (")[0] for name in names]

    def __reduce__(self) -> tuple[type[DamagedFileError], tuple[object, ...]]:
        return DamagedFileError, self.args


def model_file_name(mp: int, stage3_rank: int | None = None) -> str:
    prefix = "" if stage3_rank is None else f"zero_pp_rank_{stage3_rank}_"
    return f"{prefix}mp_rank_{mp:02d}_model_states.pt"


def optimizer_file_name(dp: int, mp: int, is_bf16: bool) -> str:
    return f"{'bf16_' if is_bf16 else ''}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt"


@dataclass
class TagFolder:
    location: str
    listing: Listing
    optimizer_files: dict[tuple[int, int], FileInfo] = field(default_factory=dict)
    """By model-parallel and data-parallel rank."""
    model_files: dict[int, FileInfo] = field(default_factory=dict)
    stage3_model_files: dict[tuple[int, int], FileInfo] = field(default_factory=dict)
    layer_files: dict[tuple[int, int], FileInfo] = field(default_factory=dict)
    """By tensor-parallel rank and layer."""
    expert_files: dict[tuple[int, int, int], FileInfo] = field(default_factory=dict)
    """By model-parallel rank, layer and expert."""
    rivals: list[str] = field(default_factory=list)
    """Optimizer files for a rank that already has one."""

    @classmethod
    async def read(cls, location: str) -> "TagFolder":
        folder = cls(location, await storage.list_folder(location))
        for file in folder.listing.files:
            folder._classify(file)
        return folder

    def _classify(self, file: FileInfo) -> None:
        name = locations.name(file.location)
        if match := OPTIMIZER_FILE.fullmatch(name):
            if self.optimizer_files.setdefault((int(match[2]), int(match[1])), file) != file:
                self.rivals.append(name)
        elif match := _MODEL_FILE.fullmatch(name):
            if match[1] is None:
                self.model_files[int(match[2])] = file
            else:
                self.stage3_model_files[int(match[2]), int(match[1])] = file
        elif match := _LAYER_FILE.fullmatch(name):
            self.layer_files[int(match[2] or 0), int(match[1])] = file
        elif match := _EXPERT_FILE.fullmatch(name):
            self.expert_files[int(match[3]), int(match[1]), int(match[2])] = file

    @property
    def name(self) -> str:
        return locations.name(self.location)

    def file(self, name: str) -> FileInfo | None:
        return next((f for f in self.listing.files if locations.name(f.location) == name), None)

    def has_folder(self, name: str) -> bool:
        return locations.join(self.location, name) in self.listing.folders

    @property
    def torch_files(self) -> list[FileInfo]:
        tables = (
            self.model_files,
            self.stage3_model_files,
            self.optimizer_files,
            self.layer_files,
            self.expert_files,
        )
        return [file for table in tables for file in table.values()]

    @property
    def is_checkpoint(self) -> bool:
        return bool(self.torch_files)

    @property
    def is_universal(self) -> bool:
        return self.is_checkpoint and self.has_folder("zero") and not self.optimizer_files

    @property
    def is_bf16(self) -> bool:
        files = self.optimizer_files.values()
        return any(locations.name(file.location).startswith("bf16_") for file in files)

    def refuse_foreign(self) -> None:
        """Name the formats that people mistake for a DeepSpeed checkpoint."""
        names = [locations.name(file.location) for file in self.listing.files]
        folders = [locations.name(folder) for folder in self.listing.folders]
        is_distributed = ".metadata" in names or any(name.endswith(".distcp") for name in names)
        if "common.pt" in names or ("metadata.json" in names and is_distributed):
            kind = "a Megatron-core distributed checkpoint"
        elif is_distributed:
            kind = "a torch.distributed.checkpoint (DCP, FSDP)"
        elif "model_optim_rng.pt" in names or any(
            re.fullmatch(r"iter_\d+|mp_rank_\d+(_\d+)*", name) for name in folders
        ):
            kind = "a Megatron-LM or Megatron-core checkpoint"
        else:
            return
        raise UnsupportedError(
            f"{self.location} is {kind}, which is not supported; only DeepSpeed's are read"
        )
