"""Text corpora: tokenizing them into indexed datasets, and merging those."""
