"""Checkpoints: layouts read them into one description, and targets write that out."""
