"""Datasets, baselines, servers and result writing that the benchmarks share."""
