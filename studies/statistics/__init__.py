"""Statistical tests and metrics for latent codes."""
