"""Splits text with Punkt, as Megatron does. Nothing is downloaded, and nothing is unpickled."""

import hashlib
import re
from dataclasses import dataclass, field
from itertools import pairwise

from shardmill_workers.errors import DamagedFileError, ShardmillError

_INSTALL = "python -m nltk.downloader punkt_tab"


@dataclass(frozen=True)
class SentenceModel:
    """Plain data, so that workers on other machines need not have it installed."""

    name: str
    digest: str
    keep_newlines: bool
    abbreviations: frozenset[str] = field(repr=False)
    collocations: frozenset[tuple[str, str]] = field(repr=False)
    starters: frozenset[str] = field(repr=False)
    contexts: tuple[tuple[str, int], ...] = field(repr=False)


def load_sentence_model(lang: str, keep_newlines: bool) -> SentenceModel:
    from nltk.data import find
    from nltk.tokenize.punkt import load_punkt_params

    try:
        found = load_punkt_params(find(f"tokenizers/punkt_tab/{lang}/"))
    except LookupError:
        raise ShardmillError(
            f"--split-sentences needs NLTK's Punkt, as Megatron does, and there is no sentence "
            f"model for {lang} here; check --lang, and run `{_INSTALL}`"
        ) from None
    except (OSError, ValueError) as error:
        raise DamagedFileError(
            f"NLTK's sentence model for {lang} is damaged ({error}); run `{_INSTALL}` again"
        ) from None
    sets = [frozenset(s) for s in (found.abbrev_types, found.collocations, found.sent_starters)]
    contexts = tuple(sorted(found.ortho_context.items()))
    digest = hashlib.sha256(repr((list(map(sorted, sets)), contexts)).encode()).hexdigest()
    return SentenceModel(
        f"punkt_tab/{lang}", digest, keep_newlines, sets[0], sets[1], sets[2], contexts
    )


class SentenceSplitter:
    def __init__(self, model: SentenceModel) -> None:
        from nltk.tokenize.punkt import PunktLanguageVars, PunktParameters, PunktSentenceTokenizer

        parameters = PunktParameters()
        parameters.abbrev_types = set(model.abbreviations)
        parameters.collocations = set(model.collocations)
        parameters.sent_starters = set(model.starters)
        # Punkt would add every word that it looks up to a defaultdict.
        parameters.ortho_context = _ZeroIfMissing(model.contexts)
        # NLTK's own copy of this pattern gives up after 5 s in one text, which a book can take.
        endings = re.compile(PunktLanguageVars().period_context_re().pattern, re.VERBOSE)
        language = type("Untimed", (PunktLanguageVars,), {"period_context_re": lambda _: endings})
        self._punkt = PunktSentenceTokenizer(parameters, lang_vars=language())
        self._keep_newlines = model.keep_newlines

    def split(self, text: str) -> list[str]:
        try:
            spans = list(self._punkt.span_tokenize(text))
        except TimeoutError:
            raise ShardmillError(
                f"NLTK gave up splitting the document that starts with {text[:60]!r}; remove it"
            ) from None
        if self._keep_newlines and spans:
            spans = list(pairwise([0, *(start for start, _ in spans[1:]), len(text)]))
        return [text[start:stop] for start, stop in spans]


class _ZeroIfMissing(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0
