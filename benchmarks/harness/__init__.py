"""Times whole commands side by side, and prints the result as Markdown."""

from benchmarks.harness.machine import data_folder, hardware, peer_python, scratch_folder, warm
from benchmarks.harness.report import markdown_table, report, spread
from benchmarks.harness.timing import SHARDMILL, Contender, Measurement, compare

__all__ = [
    "SHARDMILL",
    "Contender",
    "Measurement",
    "compare",
    "data_folder",
    "hardware",
    "markdown_table",
    "peer_python",
    "report",
    "scratch_folder",
    "spread",
    "warm",
]
