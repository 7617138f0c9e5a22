"""Inference on a trained model, its searchable collection, and the HTTP service."""
