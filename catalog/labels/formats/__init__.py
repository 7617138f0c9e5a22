"""Readers that convert each table file format to rows of text."""
