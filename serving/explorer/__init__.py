"""The explorer page at `/`, and the routes that only it uses."""
