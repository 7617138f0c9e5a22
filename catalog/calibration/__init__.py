"""Calibrate a photograph's colour and scale, and detect its separate objects."""
