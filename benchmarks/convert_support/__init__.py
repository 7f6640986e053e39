"""Inputs, checks and peers of the conversion benchmarks."""
