"""The corpus and the peers of `benchmarks.preprocess`."""
