"""CLIP and SigLIP: an image encoder and a text encoder with a shared embedding space."""

import json
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers
from torch import Tensor
from torch.nn import functional

from trainers.backbones.interface import Backbone, TextTower

TOKENIZER_FILE, TOKENIZER_CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
DUAL_ENCODER_MODEL_TYPES = ("clip", "siglip")
"""Values of `model_type` in transformers."""
CLIP_REPLACEMENTS, SIGLIP_REPLACEMENTS = {"[‘’]": "'", "[“”]": '"'}, {"[/<>]": ""}
"""Text cleaning that the original tokenizers do and TOKENIZER_FILE omits."""


class DualEncoderBackbone(Backbone):
    """A backbone whose features are the unit-length image embedding and then the mean patch."""

    def __init__(
        self,
        model: Any,
        mean: list[float],
        deviation: list[float],
        tokenizer: dict,
        tokenizer_config: dict,
    ) -> None:
        """Wrap a `CLIPModel` or `SiglipModel`, given the parsed JSON of its two tokenizer files."""
        self._is_clip = model.config.model_type == "clip"
        text_tokenizer = Tokenizer.from_str(json.dumps(tokenizer))
        tower = _create_text_tower(model, text_tokenizer, tokenizer_config["pad_token"])
        super().__init__(model.vision_model, mean, deviation, tower)
        self.projection = model.visual_projection if self._is_clip else torch.nn.Identity()
        self.patch_size = self._patch_size = model.config.vision_config.patch_size
        self._image_size = model.config.vision_config.image_size

    def resize_images(self, images: Tensor) -> Tensor:
        """Resize to a square of at least the training size, as matching with text requires."""
        area = images.shape[2] * images.shape[3]
        side = max(self._image_size, round(area**0.5 / self._patch_size) * self._patch_size)
        if images.shape[2:] == (side, side):
            return images
        return functional.interpolate(images, (side, side), mode="bicubic").clamp(0, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self._select_stages(self._run_network(images))

    def extract_pooled_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._run_network(images := self.resize_images(images))
        stages = self._select_stages(outputs)
        *middle, last = (self.reshape_to_grid(stage, images).mean((1, 2)) for stage in stages)
        embedding = functional.normalize(self.projection(outputs.pooler_output))
        return torch.cat([embedding, last], 1), torch.cat(middle, 1)

    def _run_network(self, images: Tensor) -> Any:
        return self.network(
            self.normalise_images(images), interpolate_pos_encoding=True, output_hidden_states=True
        )

    def _select_stages(self, outputs: Any) -> list[Tensor]:
        layers, last = outputs.hidden_states, outputs.last_hidden_state
        middle = [layers[len(layers) * quarter // 4] for quarter in (1, 2, 3)]
        # SigLIP applies the final layer norm to its patch tokens, and CLIP does not.
        layer_norm = self.network.get_submodule("post_layernorm")
        return [*middle, layer_norm(last) if self._is_clip else last]


class _ProjectedTextModel(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, projection: torch.nn.Module) -> None:
        super().__init__()
        self.network, self.projection = network, projection

    def forward(self, tokens: Tensor) -> Tensor:
        return self.projection(self.network(tokens).pooler_output)


def _build_normalizer(tokenizer: Tokenizer, is_clip: bool) -> normalizers.Normalizer:
    """Return the normalizer of `tokenizer`, preceded by the steps that TOKENIZER_FILE omits.

    Every family was trained on lowercase text. SigLIP 2 has the `model_type` of SigLIP, but Gemma's
    BPE tokenizer, which preserves case and punctuation.
    """
    replacements = CLIP_REPLACEMENTS if is_clip else SIGLIP_REPLACEMENTS
    if not is_clip and isinstance(tokenizer.model, models.BPE):
        replacements = {}
    steps = [normalizers.Replace(Regex(pattern), text) for pattern, text in replacements.items()]
    original_steps = [tokenizer.normalizer] if tokenizer.normalizer is not None else []
    return normalizers.Sequence([*steps, normalizers.Lowercase(), *original_steps])


def _create_text_tower(model: Any, tokenizer: Tokenizer, pad_token: str | dict) -> TextTower:
    """Return the text encoder of `model`, and configure `tokenizer` for it.

    CLIP pools at the end-of-text token. SigLIP pools at the last position, so it needs padding to
    the full context length.
    """
    is_clip = model.config.model_type == "clip"
    length = model.config.text_config.max_position_embeddings
    pad_token = pad_token["content"] if isinstance(pad_token, dict) else pad_token
    tokenizer.normalizer = _build_normalizer(tokenizer, is_clip)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(
        pad_id=tokenizer.token_to_id(pad_token),
        pad_token=pad_token,
        length=None if is_clip else length,
    )
    projection = model.text_projection if is_clip else torch.nn.Identity()
    return TextTower(_ProjectedTextModel(model.text_model, projection), tokenizer)
