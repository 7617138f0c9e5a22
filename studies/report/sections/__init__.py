"""Build the report's sections on the model and its codes."""
