"""The `measure` job: measure traits in photographs with a model."""
