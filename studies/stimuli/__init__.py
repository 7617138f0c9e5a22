"""Images and videos generated from codes, for use as experimental stimuli."""
