"""The metrics and their files, worked out one sample at a time."""

import math
from collections import Counter

from tests.support.datasets import read_rows

ALL = "seqlen,total_vocab_freq,vocab_rarity,seqlen_vocab_rarity"


def expected_values(samples, pad_id=None, vocab_size=None):
    kept = [[int(token) for token in sample if token != pad_id] for sample in samples]
    seen = Counter(token for sample in kept for token in sample)
    counts = [seen[token] for token in range(vocab_size or max(seen, default=0) + 1)]
    total = sum(max(count, 1) for count in counts)
    rarities = [-math.log(max(count, 1) / total) for count in counts]
    sums = [int(math.fsum(rarities[token] for token in sample)) for sample in kept]
    weight = 10 ** (math.ceil(math.log10(max(map(len, samples)) * max(rarities) or 1)) + 1)
    return {
        "seqlen": [len(sample) for sample in kept],
        "total_vocab_freq": counts,
        "vocab_rarity": sums,
        "seqlen_vocab_rarity": [len(s) * weight + r for s, r in zip(kept, sums, strict=True)],
    }


def assert_ranked(folder, name, values):
    def rows(role):
        return read_rows(folder / name / f"{name}_{role}")

    groups = {value: [] for value in sorted(values)}
    for sample, value in enumerate(values):
        groups[value].append(sample)
    assert rows("sample_to_metric") == [[value] for value in values]
    assert rows("index_to_metric") == [[value] for value in groups]
    samples, step = list(groups.values()), max(1, len(groups) // 100)
    assert rows("index_to_sample") == samples
    assert rows("index_to_sample_percentile_merged") == [
        [sample for row in samples[at : at + step] for sample in row]
        for at in range(0, len(samples), step)
    ]


def assert_summed(folder, name, values):
    assert read_rows(folder / name / f"{name}_metric_value") == [list(values)]


def assert_built_in(folder, samples, **options):
    for name, values in expected_values(samples, **options).items():
        (assert_summed if name == "total_vocab_freq" else assert_ranked)(folder, name, values)
