"""Draws measurements as an SVG, for the README."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.harness import Measurement

_LABELS, _PANEL, _BAR, _ROW = 220, 290, 200, 30


def _panel(left: int, title: str, rows: Sequence[tuple[str, float, str]]) -> Iterator[str]:
    yield f'<text x="{left}" y="22" font-weight="bold">{title}</text>'
    longest = max(value for _, value, _ in rows)
    for row, (name, value, label) in enumerate(rows):
        top, width = 36 + row * _ROW, max(round(_BAR * value / longest), 1)
        colour = "#1f6feb" if name.startswith("shardmill") else "#9198a1"
        yield f'<rect x="{left}" y="{top}" width="{width}" height="20" fill="{colour}"/>'
        yield f'<text x="{left + width + 6}" y="{top + 15}">{label}</text>'


def bar_chart(results: Sequence[Measurement]) -> str:
    names = (
        f'<text x="{_LABELS - 10}" y="{51 + row * _ROW}" text-anchor="end">{escape(r.name)}</text>'
        for row, r in enumerate(results)
    )
    times = [(r.name, r.median, f"{r.median:.1f} s") for r in results]
    memory = [(r.name, r.peak_rss_mb, f"{r.peak_rss_mb:,.0f} MB") for r in results]
    size = f'width="{_LABELS + 2 * _PANEL}" height="{44 + len(results) * _ROW}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        *names,
        *_panel(_LABELS, "Time until synced to disk", times),
        *_panel(_LABELS + _PANEL, "Peak memory, all processes", memory),
        "</svg>\n",
    ]
    return "\n".join(lines)
