"""Train a network to segment specimens from a few masks."""
