"""The atlas of a collection, and the registration of photographs to it."""
