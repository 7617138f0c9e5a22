"""Convert a user's edit into a new segment, and merge segments."""
