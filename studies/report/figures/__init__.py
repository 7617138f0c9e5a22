"""Render figures: their style, image grids, legends and resolution."""
