"""Build the report's sections that compare groups and species."""
