"""Convert photographs into network inputs."""
