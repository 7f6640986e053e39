"""The trees of files that the pipeline's tests copy and replace."""

import os

from tests.support.files import read_tree

NEW = {"a.bin": b"new a" * 9, "sub/b.bin": b"new b", "a.index": b"new index"}
OLD = {"a.bin": b"old a", "sub/gone.bin": b"old", "a.index": b"old index"}
MINE = {".git/HEAD": b"ref", "README.md": b"mine", "sub/notes.txt": b"mine too"}
OWNS = ("a.*", "sub")
NEIGHBOURS = {"other.bin": b"not ours", "other/a.index": b"not ours either"}


def below(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def assert_holds(place, files):
    """Exactly these files, and no empty or hidden folder besides."""
    assert read_tree(place) == files
    assert [top for top, folders, names in os.walk(place) if not folders + names] in ([], [place])
