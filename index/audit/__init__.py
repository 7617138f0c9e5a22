"""Dataset audit: duplicates, leaks between splits, label errors and outliers."""
