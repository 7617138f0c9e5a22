"""Benchmark scripts. Run each from the repository root with `python -m`; CSVs go to results/."""
