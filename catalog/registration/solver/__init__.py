"""Locate a specimen in a photograph, and fit its warp to the atlas."""
