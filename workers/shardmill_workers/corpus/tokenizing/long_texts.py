"""Encodes a long text in pieces, since an engine takes up to 100 times a text's size at once."""

import re
from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer, models

from shardmill_workers.formats.indexed import Integers

PIECE_CHARACTERS = 1 << 18

_CONTEXT = 1 << 10
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)|(?<=\S)\n(?=\S)")
_MOST_TRIES = 16


def can_be_cut(tokenizer: Tokenizer) -> bool:
    """A model other than BPE may weigh all the text that it gets, so that must be a word."""
    splitter = tokenizer.pre_tokenizer
    words = len(splitter.pre_tokenize_str("a b")) if splitter else 1
    return words > 1 or isinstance(tokenizer.model, models.BPE)


def encode_in_pieces(text: str, encode: Callable[[str], Integers]) -> Integers:
    """Cut only where the text that follows changes no token before the cut.

    Each piece is encoded behind the end of the one before, whose tokens are then dropped: a
    tokenizer may treat the start of a text in a way of its own.
    """
    parts, start, dropped = [], 0, 0
    for near in range(PIECE_CHARACTERS, len(text) - _CONTEXT, PIECE_CHARACTERS):
        places = _BETWEEN_WORDS.finditer(text, near, near + PIECE_CHARACTERS // 2)
        for place, _ in zip(places, range(_MOST_TRIES), strict=False):
            cut = place.start()
            lead = max(cut - _CONTEXT, 0)
            before, across = encode(text[lead:cut]), encode(text[lead : cut + _CONTEXT])
            if len(before) > 1 and np.array_equal(before, across[: len(before)]):
                parts.append(encode(text[start:cut])[dropped:])
                start, dropped = lead, len(before)
                break
    return np.concatenate([*parts, encode(text[start:])[dropped:]])
