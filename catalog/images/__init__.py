"""Image decoding, encoding and pixel operations."""
