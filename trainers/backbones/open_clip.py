"""Load a CLIP model in OpenCLIP format as the equivalent transformers model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trainers.backbones import OPEN_CLIP_WEIGHTS_FILE

CONFIG_FILE = "open_clip_config.json"
SUPPORTED_CONFIG_KEYS = {
    "model_cfg": {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"},
    "vision_cfg": {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"},
    "text_cfg": {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"},
}
"""Any other key specifies an architecture other than plain CLIP."""
WEIGHT_NAME_PATTERNS = {
    r"^visual\.class_embedding": "vision_model.embeddings.class_embedding",
    r"^visual\.conv1": "vision_model.embeddings.patch_embedding",
    r"^visual\.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "vision_model.pre_layrnorm",
    r"^visual\.ln_post": "vision_model.post_layernorm",
    r"^visual\.proj": "visual_projection.weight",
    r"^visual\.transformer\.resblocks": "vision_model.encoder.layers",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^ln_final": "text_model.final_layer_norm",
    r"^text_projection": "text_projection.weight",
    r"^transformer\.resblocks": "text_model.encoder.layers",
    r"\.ln_(\d)": r".layer_norm\1",
    r"\.attn\.": ".self_attn.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}


def list_unsupported_keys(model_config: dict[str, Any]) -> list[str]:
    """Return the keys of `model_config` (CONFIG_FILE's `model_cfg`) that plain CLIP lacks."""
    sections = model_config | {"model_cfg": model_config}
    unsupported = (sections[name].keys() - keys for name, keys in SUPPORTED_CONFIG_KEYS.items())
    return sorted(key for keys in unsupported for key in keys)


def load_open_clip(
    model_config: dict[str, Any], fetch_weights: Callable[[], Path]
) -> torch.nn.Module:
    """Return the `CLIPModel` for `model_config`, the `model_cfg` of CONFIG_FILE.

    Raise ValueError if the architecture is unsupported, before calling `fetch_weights`, or if
    weights are missing.
    """
    from transformers import CLIPConfig, CLIPModel

    vision, text = model_config["vision_cfg"], model_config["text_cfg"]
    if unsupported := list_unsupported_keys(model_config):
        raise ValueError(f"only plain CLIP is supported in OpenCLIP format, not {unsupported[0]}")

    def convert_config(sizes: dict[str, Any], head_count: int) -> dict[str, Any]:
        return {
            "hidden_size": sizes["width"],
            "intermediate_size": int(sizes["width"] * sizes.get("mlp_ratio", 4)),
            "num_hidden_layers": sizes["layers"],
            "num_attention_heads": head_count,
            "hidden_act": "quick_gelu" if model_config.get("quick_gelu") else "gelu",
        }

    vocab_size = text["vocab_size"]
    config = CLIPConfig(
        projection_dim=model_config["embed_dim"],
        vision_config=convert_config(vision, vision["width"] // vision.get("head_width", 64))
        | {name: vision[name] for name in ("image_size", "patch_size")},
        text_config=convert_config(text, text["heads"])
        | {"vocab_size": vocab_size, "max_position_embeddings": text["context_length"]}
        | {"bos_token_id": vocab_size - 2, "eos_token_id": vocab_size - 1},
    )
    network, loading_info = CLIPModel.from_pretrained(
        None,
        config=config,
        state_dict=_convert_state_dict(load_file(fetch_weights())),
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(f"{OPEN_CLIP_WEIGHTS_FILE} lacks weights for {missing_keys[0]}")
    return network


def _convert_state_dict(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert an OpenCLIP state dict to transformers' names and layouts."""
    converted = {}
    for name, tensor in weights.items():
        for pattern, replacement in WEIGHT_NAME_PATTERNS.items():
            name = re.sub(pattern, replacement, name)
        if "in_proj_" in name:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                converted[name.replace("in_proj_", f"{letter}_proj.")] = part
        else:
            converted[name] = tensor.T.contiguous() if "_projection" in name else tensor
    return converted
