"""From text to token ids: tokenizers, their engines, and sentences."""
