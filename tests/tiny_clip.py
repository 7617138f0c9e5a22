"""Tiny CLIP and SigLIP networks with random weights, saved in the Hugging Face Hub layout."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

VOCABULARY = ["?", "a", "photo", "of", "red", "green", "blue", "moth", "bus", "soup", "<s>", "</s>"]
CONTEXT_LENGTH, IMAGE_SIDE = 12, 32
IMAGE_MEAN, IMAGE_STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
TRANSFORMER_CONFIG = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
TRANSFORMER_CONFIG |= {"num_attention_heads": 2}


def build_tokenizer(vocabulary=VOCABULARY):
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "?")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.Whitespace(),
    )
    special_tokens = [(token, vocabulary.index(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=special_tokens
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def save_tiny_clip(kind, directory):
    """Save a "clip", "siglip" or "open_clip" network, and return it as a transformers model."""
    torch.manual_seed(0)
    directory.mkdir(exist_ok=True)
    text_config = TRANSFORMER_CONFIG | {
        "vocab_size": len(VOCABULARY),
        "max_position_embeddings": CONTEXT_LENGTH,
    }
    text_config |= {"bos_token_id": len(VOCABULARY) - 2, "eos_token_id": len(VOCABULARY) - 1}
    tower_configs = {
        "text_config": text_config,
        "vision_config": TRANSFORMER_CONFIG | {"image_size": IMAGE_SIDE, "patch_size": 8},
    }
    if kind == "siglip":
        network = transformers.SiglipModel(transformers.SiglipConfig(**tower_configs))
    else:
        network = transformers.CLIPModel(
            transformers.CLIPConfig(**tower_configs, projection_dim=16)
        )
    with torch.no_grad():
        for weights in network.parameters():
            weights += 0.1 * torch.randn_like(weights)
    build_tokenizer().save(str(directory / "tokenizer.json"))
    files = {"tokenizer_config.json": {"pad_token": "</s>"}}
    if kind == "open_clip":
        save_file(_convert_to_open_clip(network), directory / "open_clip_model.safetensors")
        shared_config = {"layers": 1, "width": 16}
        model_config = {
            "embed_dim": 16,
            "quick_gelu": True,
            "vision_cfg": shared_config
            | {"image_size": IMAGE_SIDE, "patch_size": 8, "head_width": 8},
            "text_cfg": shared_config
            | {"context_length": CONTEXT_LENGTH, "vocab_size": len(VOCABULARY), "heads": 2},
        }
        preprocess_config = {"mean": IMAGE_MEAN, "std": IMAGE_STD}
        files["open_clip_config.json"] = {
            "model_cfg": model_config,
            "preprocess_cfg": preprocess_config,
        }
    else:
        network.save_pretrained(directory)
        files["preprocessor_config.json"] = {"image_mean": IMAGE_MEAN, "image_std": IMAGE_STD}
    for name, fields in files.items():
        (directory / name).write_text(json.dumps(fields))
    return network.eval()


def _convert_to_open_clip(network):
    vision, text = network.vision_model, network.text_model
    weights = {
        "logit_scale": network.logit_scale,
        "visual.class_embedding": vision.embeddings.class_embedding,
        "visual.positional_embedding": vision.embeddings.position_embedding.weight,
        "visual.proj": network.visual_projection.weight.T,
        "positional_embedding": text.embeddings.position_embedding.weight,
        "text_projection": network.text_projection.weight.T,
    }
    modules = {"visual.conv1": vision.embeddings.patch_embedding, "ln_final": text.final_layer_norm}
    modules |= {"visual.ln_pre": vision.pre_layrnorm, "visual.ln_post": vision.post_layernorm}
    modules |= {"token_embedding": text.embeddings.token_embedding}
    for tower, prefix in ((vision, "visual."), (text, "")):
        block, layer = f"{prefix}transformer.resblocks.0", tower.encoder.layers[0]
        attention = layer.self_attn
        modules |= {f"{block}.ln_1": layer.layer_norm1, f"{block}.ln_2": layer.layer_norm2}
        modules |= {f"{block}.mlp.c_fc": layer.mlp.fc1, f"{block}.mlp.c_proj": layer.mlp.fc2}
        modules[f"{block}.attn.out_proj"] = attention.out_proj
        for kind in ("weight", "bias"):
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            weights[f"{block}.attn.in_proj_{kind}"] = torch.cat(
                [getattr(p, kind) for p in projections]
            )
    for name, module in modules.items():
        weights |= {f"{name}.{kind}": tensor for kind, tensor in module.named_parameters()}
    return {name: tensor.detach().contiguous() for name, tensor in weights.items()}
