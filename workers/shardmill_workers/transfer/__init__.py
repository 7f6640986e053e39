"""Moves bytes once: files are described as recipes over source ranges, and built in tasks.

Knows nothing of checkpoints.
"""
