"""Each layout turns the metadata of a tag folder into the same description."""
