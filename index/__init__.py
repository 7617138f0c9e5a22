"""Vector search, template algebra and queries."""
