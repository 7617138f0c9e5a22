"""Benchmarks of result quality, each compared with baselines."""
