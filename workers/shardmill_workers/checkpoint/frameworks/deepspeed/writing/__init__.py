"""Writes universal checkpoints, and ordinary ones for any number of ranks."""
