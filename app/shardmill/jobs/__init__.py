"""Jobs: their records, their store and the daemon's scheduler. Private."""
