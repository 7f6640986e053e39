"""A job of each kind that writes, with the output and the time of an undisturbed run."""

import json
import os
import random
from dataclasses import dataclass, replace

import numpy as np

from shardmill_workers.analysis import manifest
from tests.support.datasets import write_flat
from tests.support.files import read_tree
from tests.support.jobs import shardmill

KILLS = int(os.environ.get("SHARDMILL_KILLS", "6"))
SEED = os.environ.get("SHARDMILL_KILL_SEED", "0")
KINDS = ("universal", "preprocess", "analyze", "zero", "merge", "safetensors")


@dataclass
class Workload:
    kind: str
    sources: list[str]
    options: dict
    markers: tuple[str, ...] = ("*.idx", "*.manifest.json")
    expected: dict | None = None
    """The files below the place, the destination's parent."""
    seconds: float = 0.0

    @property
    def folder(self):
        return os.path.dirname(self.sources[0])

    def moved_to(self, folder):
        """A dataset's record names its sources."""
        sources = [source.replace(self.folder, folder) for source in self.sources]
        expected = dict(self.expected)
        for name in filter(lambda name: name.endswith(".record.json"), expected):
            for old, new in zip(self.sources, sources, strict=True):
                expected[name] = expected[name].replace(old.encode(), new.encode())
        return replace(self, sources=sources, expected=expected)

    def fields(self, place, overwrite=False):
        source = self.sources if len(self.sources) > 1 else self.sources[0]
        return {
            "source": source,
            "destination": f"{place}/out",
            "overwrite": overwrite,
        } | self.options

    def arguments(self, place, overwrite=False):
        options = (self.options | {"overwrite": overwrite, "workers": 2, "json": True}).items()
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options
            if value is not False
        ]
        return [self.kind, *self.sources, f"{place}/out", *flags]

    def rehearsed(self, place):
        done = shardmill(*self.arguments(place))
        assert done.returncode == 0, done.stdout + done.stderr
        stats = json.loads(done.stdout)["result"]["stats"]
        after_planning = stats["seconds"] - stats["phases"][0]["seconds"]
        return replace(self, expected=read_tree(place), seconds=after_planning)


def _dataset(prefix, seed):
    chance = np.random.default_rng(seed)
    sizes = chance.integers(1, 200, 50_000)
    return write_flat(prefix, chance.integers(0, 999, sizes.sum(), np.uint16), sizes)


def _corpus(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [f"w{number}" for number in range(500)]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    chance = random.Random(0)
    texts = (" ".join(chance.choices(words, k=chance.randrange(1, 200))) for _ in range(3000))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    options = {"tokenizer": f"{folder}/tokenizer.json", "shuffle": True, "shard_size": "200KB"}
    return Workload("preprocess", [f"{folder}/text.jsonl"], options)


def _conversion(target, folder):
    """Large enough for several tasks, and for an upload in parts."""
    from tests.support.synthetic import random_state, write_zero

    shapes = {"embedding": (4200, 1000), **{f"layer{n}": (300, 100 + n) for n in range(6)}}
    source = write_zero(folder / "global_step7", random_state(shapes), [list(shapes)], dp=2)
    options = {"zero": {"dp": 3}, "safetensors": {"max_shard_size": "300KB"}}.get(target, {})
    marker = {"zero": "*_model_states.pt", "safetensors": "*.index.json"}
    markers = ("*/shardmill.json", marker.get(target, "*/optimizer_state.pt"))
    return Workload("convert", [str(source)], {"format": target, **options}, markers)


def make_workload(name, folder):
    folder.mkdir(parents=True)
    if name == "analyze":
        markers = tuple(f"out/{pattern}" for pattern in manifest.MARKERS)
        return Workload(
            name, [_dataset(folder / "d", 0)], {"metrics": "seqlen,vocab_rarity"}, markers
        )
    if name == "merge":
        return Workload(name, [_dataset(folder / f"d{n}", n) for n in range(2)], {})
    return _corpus(folder) if name == "preprocess" else _conversion(name, folder)
