"""Eyespot's version, defined in code because cluster workers run it without package metadata."""

VERSION = "0.2.0"
PACKAGES = ("eyespot", "cluster", "serving", "trainers", "studies", "index", "catalog")
