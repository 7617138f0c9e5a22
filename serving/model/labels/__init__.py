"""Resolve the names in a query to fitted labels, added labels or free text."""
