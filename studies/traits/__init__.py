"""Traits measured on a specimen in its original photograph."""
