"""HTTP client for a served model. It needs no torch, Ray, ONNX Runtime or FAISS."""
