"""Post-processing of a trained ladder: code axes, ONNX export and image generation."""
