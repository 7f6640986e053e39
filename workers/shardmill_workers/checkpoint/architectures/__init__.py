"""What the names of a model's tensors mean, in each framework. No I/O."""
