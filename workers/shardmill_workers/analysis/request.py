"""The request of the `analyze` job."""

import re
from dataclasses import dataclass
from typing import ClassVar, Literal

from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import DRY_RUN, JobRequest, option

DEFAULT_METRICS = ("seqlen", "vocab_rarity")
MOST_METRICS = 100
LARGEST_VOCABULARY = 1 << 24
LONGEST_WINDOW = (1 << 31) - 1

# A metric's name becomes that of a folder and of its files.
_METRIC_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}")
_RANGES = {
    "seq_len": (1, LONGEST_WINDOW),
    "vocab_size": (1, LARGEST_VOCABULARY),
    "pad_id": (-(1 << 63), (1 << 63) - 1),
}


def is_metric_name(name: object) -> bool:
    return isinstance(name, str) and _METRIC_NAME.fullmatch(name) is not None


@dataclass(frozen=True, kw_only=True)
class AnalyzeRequest(JobRequest):
    """Index a dataset's samples by difficulty, for curriculum learning."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "destination")
    planner: ClassVar[str] = "shardmill_workers.analysis.planner:plan_analysis"
    # The command keeps OpenBLAS to one thread, so numpy starts none.
    planner_modules: ClassVar[tuple[str, ...]] = ("shardmill_workers.analysis.planner",)

    kind: Literal["analyze"] = "analyze"
    source: str = option(
        "An indexed dataset: the prefix of its .bin and .idx, or of its manifest.",
        examples=["data/corpus_text_document"],
    )
    destination: str = option("The folder to write.", examples=["data/analysis"])
    metrics: tuple[str, ...] | str = option(
        "A list, or names joined by commas: seqlen, total_vocab_freq, vocab_rarity, "
        "seqlen_vocab_rarity, or those of installed plug-ins.",
        DEFAULT_METRICS,
    )
    seq_len: int | None = option(
        "Measure windows of this many tokens, as TokenLoader cuts them, not sequences.", None
    )
    pad_id: int | None = option("A token that the built-in metrics leave out.", None)
    vocab_size: int | None = option(
        "The length of the table of frequencies, if not the highest token plus one.", None
    )
    overwrite: bool = option("Replace an earlier analysis in the destination.", False)
    dry_run: bool = option(DRY_RUN, False)

    def __post_init__(self) -> None:
        entries = [self.metrics] if isinstance(self.metrics, str) else self.metrics
        names = (name.strip() for entry in entries for name in entry.split(","))
        object.__setattr__(self, "metrics", tuple(dict.fromkeys(filter(None, names))))
        if not 1 <= len(self.metrics) <= MOST_METRICS:
            raise UsageError(f"--metrics must name from 1 to {MOST_METRICS} metrics", "metrics")
        for name in self.metrics:
            if not is_metric_name(name):
                raise UsageError(
                    f"a metric's name has up to 100 letters, digits, '_' and '-': {name!r:.120}",
                    "metrics",
                )
        for field, (least, most) in _RANGES.items():
            value = getattr(self, field)
            if value is not None and not least <= value <= most:
                flag = field.replace("_", "-")
                raise UsageError(f"--{flag} must be between {least:,} and {most:,}", field)

    def output_location(self) -> str:
        return self.destination
