"""The model directory format, and the `Model` class that loads it."""
