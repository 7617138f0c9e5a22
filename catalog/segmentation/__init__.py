"""Segment specimens from their background, and align them."""
