"""Speed benchmarks, each compared with a simple baseline."""
