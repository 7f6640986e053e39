"""Finds the fast engine that agrees with a tokenizer on awkward strings."""

import random
from contextlib import suppress

from tokenizers import Tokenizer

from shardmill_workers.corpus.tokenizing.fast_engines import FastEngine, Fastokens
from shardmill_workers.corpus.tokenizing.reference import Reference
from shardmill_workers.corpus.tokenizing.word_cache import WordCache
from shardmill_workers.errors import ShardmillError

_AWKWARD = (
    *" \t\n\r\0\x1c\x85\xa0\u2028\u3000\u200d\ufeff\ufffd\u0301\u0344\u0600\u2581'.,-/_aZ7",
    *(" ", "  ", "\n\n", "'s", "'LL", "the", " The", "12345", "\xe9", "\u0130", "\u017f", "\ufb01"),
    *("\xb2", "\u0663", "\u4e2d\u6587", "\ud55c", "\u0915\u093f", "\U0001f600", "\U0010fffd"),
)
_PROBES = 400
_MOST_ADDED_TOKENS_PROBED = 8


def _probes(tokenizer: Tokenizer) -> list[str]:
    """What a sample of a corpus would rarely hold: odd white space, marks and added tokens."""
    added = {
        (token.lstrip, token.rstrip, token.single_word, token.normalized, token.special): token
        for _, token in sorted(tokenizer.get_added_tokens_decoder().items())
    }
    contents = [token.content for token in added.values()][:_MOST_ADDED_TOKENS_PROBED]
    parts, chance = [*_AWKWARD, *contents * 4], random.Random(0)
    mixed = ["".join(chance.choices(parts, k=chance.randint(1, 8))) for _ in range(_PROBES)]
    return [*mixed, "", *(f"{text} a {text}a{text}  {text}\n" for text in contents)]


def find_fast_engine(reference: Reference) -> FastEngine | None:
    """The answer follows from the tokenizer alone, so every worker finds the same."""
    for kind in (Fastokens, WordCache):
        with suppress(ShardmillError):
            engine = kind(reference)
            engine.require_agreement(_probes(reference.tokenizer))
            return engine
    return None
