"""Benchmarks. `python -m benchmarks [NAME...]` runs the modules here that have a `main`."""
