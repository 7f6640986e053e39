"""What `verify` reads, and what it looks for."""
