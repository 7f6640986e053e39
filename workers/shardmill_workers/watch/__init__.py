"""Follows a training run, and has each of its checkpoints converted."""
