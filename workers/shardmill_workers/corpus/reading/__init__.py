"""Reads documents from files of any supported kind. The readers block, so run in a thread."""
