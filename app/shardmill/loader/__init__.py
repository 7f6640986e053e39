"""Feeds training with windows of tokens, and resumes exactly on any number of ranks."""

from shardmill.loader._curriculum import Curriculum
from shardmill.loader._indexed import IndexedDataset
from shardmill.loader._loader import TokenLoader

__all__ = ["Curriculum", "IndexedDataset", "TokenLoader"]
