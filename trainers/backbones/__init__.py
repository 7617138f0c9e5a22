"""Pretrained networks behind one interface, from timm, transformers, OpenCLIP or user code."""

OPEN_CLIP_WEIGHTS_FILE = "open_clip_model.safetensors"
