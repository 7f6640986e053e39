"""Markdown tables, in the form that the docs use."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.harness.timing import Measurement


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the least and the greatest."""
    median = f"{statistics.median(values):,.{digits}f}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def report(title: str, results: Mapping[str, Measurement], baseline: str) -> None:
    """Print what `compare` found, with each time as a multiple of the baseline's."""
    header = [title, "Seconds", f"Time / {baseline}", "CPU seconds", "Peak MB, RSS (PSS)"]
    rows = [
        [
            result.name,
            spread(result.seconds),
            "1" if result.name == baseline else spread(result.ratios_to(results[baseline])),
            f"{statistics.median(result.cpu_seconds):.1f}",
            f"{result.peak_rss_mb:,.0f} ({result.peak_pss_mb:,.0f})",
        ]
        for result in results.values()
    ]
    print(markdown_table(header, rows), end="\n\n", flush=True)
