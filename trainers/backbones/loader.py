"""Load a timm, transformers or OpenCLIP network from a local directory or the Hugging Face Hub."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainers.backbones import OPEN_CLIP_WEIGHTS_FILE, open_clip
from trainers.backbones.interface import IMAGENET_MEAN, IMAGENET_STD, Backbone
from trainers.backbones.towers import (
    DUAL_ENCODER_MODEL_TYPES,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    DualEncoderBackbone,
)

PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"


class TransformersBackbone(Backbone):
    """A transformers model whose stages are the hidden states after each quarter of its layers."""

    def __init__(self, network: nn.Module, preprocessor_config: dict[str, Any]) -> None:
        mean = preprocessor_config.get("image_mean", IMAGENET_MEAN)
        super().__init__(network, mean, preprocessor_config.get("image_std", IMAGENET_STD))
        self.patch_size = getattr(network.config, "patch_size", None)

    def forward(self, images: Tensor) -> list[Tensor]:
        outputs = self._run_network(images)
        layers = outputs.hidden_states
        middle = [layers[len(layers) * quarter // 4] for quarter in (1, 2, 3)]
        return [*middle, outputs.last_hidden_state]

    def extract_hidden_patch_features(self, images: Tensor) -> list[Tensor]:
        layers = self._run_network(images).hidden_states
        depth = len(layers) - 1
        return [
            self.reshape_to_grid(layers[depth * quarter // 4], images) for quarter in (1, 2, 3, 4)
        ]

    def _run_network(self, images: Tensor) -> Any:
        return self.network(pixel_values=self.normalise_images(images), output_hidden_states=True)


def load_backbone(name: str, directory: Path | None) -> Backbone:
    """Load the backbone `name` from `directory`, or from the hub if `directory` is None.

    `directory` is `name` itself or the hub's cached copy, whose missing files are downloaded.
    """
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    is_local = Path(name).is_dir()

    def fetch_file(file: str) -> Path:
        if directory and (is_local or (directory / file).exists()):
            return directory / file
        return Path(hf_hub_download(name, file))

    def read_json(file: str) -> dict[str, Any]:
        return json.loads(fetch_file(file).read_text(encoding="utf-8"))

    def create_dual_encoder(model: nn.Module, config: dict[str, Any], *keys: str) -> Backbone:
        mean, deviation = (config[key] for key in keys)
        tokenizer_files = read_json(TOKENIZER_FILE), read_json(TOKENIZER_CONFIG_FILE)
        return DualEncoderBackbone(model, mean, deviation, *tokenizer_files)

    # `file_exists` is not used, because it raises on the plain 404 that a hub mirror returns.
    files = [path.name for path in directory.iterdir()] if directory else list_repo_files(name)
    is_open_clip = OPEN_CLIP_WEIGHTS_FILE in files
    if is_open_clip and "config.json" in files:
        # timm or transformers may still load an architecture other than plain CLIP.
        model_config = read_json(open_clip.CONFIG_FILE)["model_cfg"]
        is_open_clip = not open_clip.list_unsupported_keys(model_config)
    if not is_open_clip and "pretrained_cfg" in read_json("config.json"):
        import timm

        # timm warns that a feature extractor does not use the classifier's weights.
        logging.getLogger("timm").setLevel(logging.ERROR)
        source = f"local-dir:{directory}" if directory else f"hf-hub:{name}"
        network = timm.create_model(source, pretrained=True, features_only=True)
        return Backbone(network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])

    import transformers

    transformers.logging.disable_progress_bar()
    # Silence the warning that SigLIP's unused default token IDs are outside its vocabulary.
    transformers.logging.get_logger("transformers.configuration_utils").setLevel("ERROR")
    if is_open_clip:
        config = read_json(open_clip.CONFIG_FILE)
        network = open_clip.load_open_clip(
            config["model_cfg"], lambda: fetch_file(OPEN_CLIP_WEIGHTS_FILE)
        )
        return create_dual_encoder(network, config["preprocess_cfg"], "mean", "std")
    has_config = not is_local or Path(name, PREPROCESSOR_CONFIG_FILE).exists()
    config = read_json(PREPROCESSOR_CONFIG_FILE) if has_config else {}
    network = transformers.AutoModel.from_pretrained(directory or name, dtype=torch.float32)
    if network.config.model_type in DUAL_ENCODER_MODEL_TYPES:
        return create_dual_encoder(
            network, read_json(PREPROCESSOR_CONFIG_FILE), "image_mean", "image_std"
        )
    return TransformersBackbone(network, config)
