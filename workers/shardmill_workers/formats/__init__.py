"""File formats, read and written by byte range."""
