"""Store, search and edit the items that a model searches."""
