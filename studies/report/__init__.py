"""Build the report, a self-contained HTML page that opens offline."""
