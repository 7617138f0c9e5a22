"""Reliability benchmarks: faults, invalid input, overload, installation and large inputs."""
