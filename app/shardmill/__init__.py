"""shardmill: checkpoint conversion, tokenizing and data loading for large-model training."""
