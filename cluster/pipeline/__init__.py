"""The stages of a fit and the runner that executes them."""
