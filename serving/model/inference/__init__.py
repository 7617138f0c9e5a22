"""Run a model's ONNX graphs, directly or in a server's thread pool."""
