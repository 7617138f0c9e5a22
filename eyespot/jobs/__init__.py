"""Batch jobs over a whole collection or image source, run by the commands and the Python API."""
