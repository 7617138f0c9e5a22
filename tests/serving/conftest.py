"""Browser fixtures."""

from page_fixtures import console, page

__all__ = ["console", "page"]
