"""The files of a tag folder, sorted by what their names say."""

import re
from dataclasses import dataclass, field, replace

from shardmill_workers.checkpoint.containers.folder import Folder
from shardmill_workers.storage import FileInfo, locations

OPTIMIZER_FILE = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_LAYER_FILE = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERT_FILE = re.compile(r"layer_(\d+)_expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
_FAST_WRITERS_PART = re.compile(r".*_states\.pt-\d+\.\d+")


def model_file_name(mp: int, stage3_rank: int | None = None) -> str:
    prefix = "" if stage3_rank is None else f"zero_pp_rank_{stage3_rank}_"
    return f"{prefix}mp_rank_{mp:02d}_model_states.pt"


def optimizer_file_name(dp: int, mp: int, is_bf16: bool) -> str:
    return f"{'bf16_' if is_bf16 else ''}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt"


@dataclass
class TagFolder(Folder):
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
    parts: list[str] = field(default_factory=list)
    """The pieces that the fast writer cuts one file into."""
    sp: int = 1
    """The sequence-parallel size, if the files' names have that rank as their `mp_rank`."""

    @classmethod
    def of(cls, plain: Folder) -> "TagFolder":
        folder = cls(plain.location, plain.listing)
        for file in () if plain.chosen else folder.listing.files:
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
        elif _FAST_WRITERS_PART.fullmatch(name):
            self.parts.append(name)

    def with_sequence_ranks(self) -> "TagFolder":
        """Each rank is one of ZeRO's, whatever its `mp_rank`, which only repeats its number."""
        sp = 1 + max(mp for mp, _ in (*self.optimizer_files, *self.stage3_model_files))

        def folded(files: dict[tuple[int, int], FileInfo]) -> dict[tuple[int, int], FileInfo]:
            return {(0, dp): file for (_, dp), file in files.items()}

        return replace(
            self,
            sp=sp,
            optimizer_files=folded(self.optimizer_files),
            stage3_model_files=folded(self.stage3_model_files),
            model_files={mp: file for mp, file in self.model_files.items() if mp == 0},
        )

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
    def is_universal(self) -> bool:
        return "zero" in self.folders and not self.optimizer_files

    @property
    def is_bf16(self) -> bool:
        files = self.optimizer_files.values()
        return any(locations.name(file.location).startswith("bf16_") for file in files)
