"""Measures the samples of a dataset, and indexes them by difficulty for curriculum learning."""
