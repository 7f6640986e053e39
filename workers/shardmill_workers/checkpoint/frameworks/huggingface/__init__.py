"""Hugging Face's model folders and adapters, and plain files of weights."""
