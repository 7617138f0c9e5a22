"""Generate synthetic specimens with known generative factors."""
