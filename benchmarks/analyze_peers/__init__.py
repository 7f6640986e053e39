"""What `shardmill analyze` is compared with."""
