"""One package for each framework. None imports another."""
