"""Label tables, label encoding and dataset splits."""
