"""Building blocks of the ladder's encoder and decoder."""
