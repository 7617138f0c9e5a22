"""Simulated evolution in the latent space (DHRL §4.4)."""
