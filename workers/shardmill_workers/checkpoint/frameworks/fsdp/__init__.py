"""PyTorch's own: FSDP as DCP, Accelerate, the Trainer, torchtitan and verl save it."""
