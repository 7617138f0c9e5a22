"""Tests of the CLIP and SigLIP backbones against their reference implementations."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny_clip
from catalog.runtime.errors import UserError
from trainers.backbones.registry import CLIP, SIGLIP, find_backbone

TEXTS = ["A RED moth", "soup"]


def load_backbone(name):
    return find_backbone(str(name), "backbone.name").load_network()


@pytest.mark.parametrize("kind", ["clip", "siglip", "open_clip"])
def test_image_and_text_embeddings_match_transformers(kind, tmp_path):
    network, backbone = tiny_clip.save_tiny_clip(kind, tmp_path), load_backbone(tmp_path)
    images = torch.rand(2, 3, tiny_clip.IMAGE_SIDE, tiny_clip.IMAGE_SIDE)
    mean, deviation = (
        torch.tensor(values).view(3, 1, 1) for values in (tiny_clip.IMAGE_MEAN, tiny_clip.IMAGE_STD)
    )
    tokens = torch.full((2, tiny_clip.CONTEXT_LENGTH), tiny_clip.VOCABULARY.index("</s>"))
    for row, text in zip(tokens, TEXTS, strict=True):
        token_texts = ["<s>", *text.lower().split()]
        row[: len(token_texts)] = torch.tensor([*map(tiny_clip.VOCABULARY.index, token_texts)])
    expected = network(input_ids=tokens, pixel_values=(images - mean) / deviation)
    torch.testing.assert_close(
        backbone.extract_pooled_features(images)[0][:, :16], expected.image_embeds
    )
    tower = backbone.text_tower
    torch.testing.assert_close(tower(tower.tokenise_texts(TEXTS)), expected.text_embeds)


def test_non_square_images_are_resized_without_cropping(tmp_path):
    tiny_clip.save_tiny_clip("clip", tmp_path)
    backbone, images = load_backbone(tmp_path), torch.rand(1, 3, 12, 20).repeat(2, 1, 1, 1)
    images[1, :, -2:, -2:] = 0
    assert not torch.allclose(*backbone.extract_pooled_features(images)[0], atol=1e-3)
    assert backbone.resize_images(images).shape[2:] == (tiny_clip.IMAGE_SIDE, tiny_clip.IMAGE_SIDE)
    assert backbone.resize_images(torch.rand(1, 3, 32, 128)).shape[2:] == (64, 64)


def test_unsupported_open_clip_files_are_rejected(tmp_path):
    tiny_clip.save_tiny_clip("open_clip", tmp_path)
    weights = load_file(path := tmp_path / "open_clip_model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in weights.items() if "ln_pre" not in name}, path
    )
    with pytest.raises(UserError, match="lacks weights"):
        load_backbone(tmp_path)
    config = json.loads((path := tmp_path / "open_clip_config.json").read_text())
    config["model_cfg"]["vision_cfg"]["pool_type"] = "avg"
    path.write_text(json.dumps(config))
    with pytest.raises(
        UserError, match="only plain CLIP is supported in OpenCLIP format, not pool_type"
    ):
        load_backbone(tmp_path)


REFERENCE_EMBEDDINGS = {
    CLIP: [[-0.00251, -0.00215, 0.00421], [0.01722, -0.00994, 0.02812]],
    SIGLIP: [[-0.0095, -0.02863, 0.00079], [0.01837, -0.02319, -0.00346]],
}
"""The first image and text components, from open_clip 4.3 and transformers with sentencepiece."""


@pytest.mark.long
@pytest.mark.parametrize("name", [CLIP, SIGLIP])
def test_pretrained_towers_match_reference_embeddings(name):
    backbone = load_backbone(name)
    pixels = (np.indices((3, 224, 224)).T @ [80, 1, 2] % 256).T[None]
    image_embedding = backbone.extract_pooled_features(
        torch.tensor(pixels / 255, dtype=torch.float32)
    )[0]
    text_embedding = backbone.text_tower(
        backbone.text_tower.tokenise_texts(["  A cat’s “RED” café, in/out!"])
    )
    np.testing.assert_allclose(
        [image_embedding[0, :3], text_embedding[0, :3]], REFERENCE_EMBEDDINGS[name], atol=2e-5
    )
