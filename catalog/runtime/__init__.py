"""Errors, file operations, devices, parallelism and progress reporting."""
