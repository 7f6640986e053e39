"""DeepSpeed: ZeRO checkpoints of every stage, and universal ones."""
