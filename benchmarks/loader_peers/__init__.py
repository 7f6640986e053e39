"""The runs of the loader's benchmark. Each prints one line of JSON."""
