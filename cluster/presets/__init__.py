"""A run's configuration, and the presets that supply its defaults."""
