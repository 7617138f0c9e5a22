"""Start or connect to a Ray cluster and run work on it."""
