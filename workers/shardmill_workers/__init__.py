"""The work behind shardmill's jobs. Private: programs should import `shardmill` instead."""

__version__ = "0.2.0"
