"""Train a network to segment marks from a few annotated photographs."""
