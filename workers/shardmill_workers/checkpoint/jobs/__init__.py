"""The jobs: convert, inspect and verify."""
