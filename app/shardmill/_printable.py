"""Keeps text from files and requests from driving a terminal or forging a log line."""

import re

# Control characters, line separators, and the marks that reorder what is displayed.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(line: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], line)


def printable_lines(text: str, indent: str = "") -> str:
    return f"\n{indent}".join(map(printable, text.split("\n")))
