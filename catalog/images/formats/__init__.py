"""Image decoders, one module per format family, with header parsing and corruption checks."""
