"""Datasets whose tokens count up, so that a window's first token says which one it is."""

from itertools import islice

import numpy as np
import psutil

from shardmill.loader import TokenLoader
from tests.support.datasets import write_flat

LENGTH = 4


def counting(prefix, windows, first=0):
    """Window `i` has the number `first + i`."""
    tokens = np.arange(windows * LENGTH + 1) + first * LENGTH
    return write_flat(prefix, tokens, [len(tokens)], "int32")


def numbers(loader, batches):
    taken = islice(loader, batches)
    return [token // LENGTH for batch in taken for token in batch["input_ids"][:, 0].tolist()]


def first_numbers(data, count, **options):
    with TokenLoader(data, LENGTH, count, **options) as loader:
        return numbers(loader, 1)


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [c for c in children if is_running(c) and "shardmill.loader" in " ".join(c.cmdline())]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
