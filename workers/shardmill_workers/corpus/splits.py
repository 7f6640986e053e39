"""Tells a downloaded dataset's splits apart by their files' names, as the hub's loaders do."""

import glob
import os
import re
from collections.abc import Sequence

from shardmill_workers.errors import ShardmillError, name_some
from shardmill_workers.storage import FileInfo, locations

EVERY_SPLIT = "all"

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def _split_of(relative: str) -> tuple[str | None, bool]:
    """A file's split, and whether a name on its path says nothing else."""
    names = [re.findall("[a-z]+", name.partition(".")[0]) for name in relative.lower().split("/")]
    for words in names:
        if len(said := set(words) - {"of", "split", "set", "data"}) == 1 and said <= _SPLITS.keys():
            return _SPLITS[said.pop()], True
    words = re.findall("[a-z]+", relative.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None), False


def held_out_among(sources: Sequence[str]) -> list[str]:
    """The sources that plainly name held-out data, if another names training data.

    In the order of a shell's `data/*` they are refused, since nobody need have chosen them.
    """
    named = [source for source in sources if not glob.has_magic(source)]
    start = os.path.commonprefix(named).rfind("/") + 1  # noqa: RUF071 - commonpath takes no URL
    found = ((source, *_split_of(source[start:])) for source in named)
    marked = {source: split for source, split, is_plain in found if is_plain}
    held = [source for source, split in marked.items() if split != "train"]
    if len(held) in (0, len(marked)):
        return []
    if next(iter(marked)) in held or list(marked) == sorted(marked):
        raise ShardmillError(
            f"the sources name validation or test data beside training data: {name_some(held)}. "
            f"Leave that out, or pass --split {EVERY_SPLIT} to read everything"
        )
    return held


def choose(files: list[FileInfo], folder: str, wanted: str | None) -> list[FileInfo] | None:
    """The files of one split, `train` by default; or None if these have no splits."""
    names = [locations.relative(file.location, folder) for file in files]
    if not files:
        return None
    splits, plain = zip(*map(_split_of, names), strict=True)
    found = set(splits)
    if wanted == EVERY_SPLIT:
        return files
    if wanted is not None:
        split = _SPLITS.get(wanted.lower())
        if split is None:  # such as train_sft
            own = re.compile(rf"(^|[/._-]){re.escape(wanted)}([/.-]|_?[0-9])")
            return [f for f, name in zip(files, names, strict=True) if own.search(name)] or None
        # What no name sets aside is for training.
        chosen = [f for f, own in zip(files, splits, strict=True) if (own or "train") == split]
        if found != {None} and not chosen:
            raise ShardmillError(f"{folder} has no {wanted} split, but {name_some(names)}")
        return None if found == {None} else chosen
    held = [name for name, split in zip(names, splits, strict=True) if split not in (None, "train")]
    is_plain = any(says and split != "train" for split, says in zip(splits, plain, strict=True))
    if len(found) == 1 or not held or not (is_plain or "train" in found or None not in found):
        return None
    if "train" in found and None not in found:
        return [file for file, split in zip(files, splits, strict=True) if split == "train"]
    raise ShardmillError(
        f"{folder} seems to hold validation or test data among the rest: {name_some(held)}. "
        f"Pass --split train to leave that out, or --split {EVERY_SPLIT} to read everything"
    )
