"""The routes and middleware of the HTTP API."""
