"""Tests of the backbone interface, registry and ONNX export."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import cloudpickle
import numpy as np
import onnx
import pytest
import timm
import torch
import transformers
from timm.models import _hub
from torch import nn

import tiny_clip
from benchmarks.harness import procedural
from catalog.runtime.errors import UserError
from cluster.pipeline.parity import check_onnx_parity, quantise_and_validate
from serving.model.inference.graph import OnnxGraph
from trainers.backbones import registry
from trainers.backbones.export import export_backbone, export_patch_features, export_text_tower
from trainers.backbones.interface import Backbone, convert_pixels_to_input
from trainers.backbones.registry import (
    DINO,
    RESNET,
    BackboneSource,
    find_backbone,
    is_cached,
    register_backbone,
)
from trainers.onnx_export import get_probe_path

PIXELS = np.random.default_rng(0).integers(256, size=(2, 32, 48, 3), dtype=np.uint8)
IMAGES = convert_pixels_to_input(torch.tensor(PIXELS))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
KINDS = [f"{library} {dtype}" for library in ("timm", "transformers") for dtype in DTYPES]
TWO_TOWER_KINDS = ["clip", "siglip"]


def save_backbone(kind, directory):
    """Save a tiny network and return its source. All dtypes share the weights, up to rounding."""
    if kind in TWO_TOWER_KINDS:
        tiny_clip.save_tiny_clip(kind, directory)
        return find_backbone(str(directory), "backbone.name")
    library, dtype = kind.split()
    torch.manual_seed(0)
    if library == "timm":
        network = timm.create_model("test_resnet").to(DTYPES[dtype])
        _hub.save_for_hf(network, directory, safe_serialization=True)
    else:
        config = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        network = transformers.Dinov2Model(transformers.Dinov2Config(**config))
        network.to(DTYPES[dtype]).save_pretrained(directory)
        normalisation = {"image_mean": [0.5] * 3, "image_std": [0.2] * 3}
        (directory / "preprocessor_config.json").write_text(json.dumps(normalisation))
    return find_backbone(str(directory), "backbone.name")


@pytest.fixture
def register_custom_backbone(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    class TwoStages(nn.ModuleList):
        def forward(self, images):
            return [first := self[0](images), self[1](first.relu())]

    def build_backbone():
        torch.manual_seed(0)
        return Backbone(TwoStages([nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 6, 2, 2)]))

    def register_version(version=1):
        register_backbone("custom", build_backbone, version=version, operations=30)
        return find_backbone("custom", "backbone.name")

    return register_version


@pytest.mark.parametrize("kind", [*KINDS, *TWO_TOWER_KINDS, "registered"])
def test_backbone_satisfies_interface(kind, register_custom_backbone, tmp_path):
    source = (
        register_custom_backbone()
        if kind == "registered"
        else save_backbone(kind, tmp_path / "weights")
    )
    assert is_cached(source.name) and source.flops_per_pixel > 0
    backbone = cloudpickle.loads(cloudpickle.dumps(source)).load_network()
    assert (backbone.text_tower is not None) == (kind in TWO_TOWER_KINDS) and not backbone.training
    assert {(w.dtype, w.requires_grad) for w in backbone.parameters()} == {(torch.float32, False)}

    stages, pooled, patches = (
        backbone(IMAGES),
        backbone.extract_pooled_features(IMAGES),
        backbone.extract_patch_features(IMAGES),
    )
    assert len(backbone.extract_hidden_patch_features(IMAGES)) == len(stages) > 1
    assert patches.shape[1] < patches.shape[2]
    mean_patch = backbone.extract_patch_features(backbone.resize_images(IMAGES)).mean((1, 2))
    torch.testing.assert_close(pooled[0][:, -patches.shape[3] :], mean_patch)
    torch.testing.assert_close(backbone.extract_pooled_features(IMAGES[1:])[0], pooled[0][1:])
    if kind.endswith("16"):
        fp32_features = (
            save_backbone(kind[:-4] + "fp32", tmp_path / "exact")
            .load_network()
            .extract_pooled_features(IMAGES)[0]
        )
        assert 0 < (pooled[0] - fp32_features).norm() < 0.05 * fp32_features.norm()

    rows = [1, 0, 1]
    export_backbone(source, PIXELS, tmp_path / "pooled.onnx")
    for actual, expected in zip(
        OnnxGraph(tmp_path / "pooled.onnx")(PIXELS[rows]), pooled, strict=True
    ):
        np.testing.assert_allclose(actual, expected[rows], atol=1e-4)
    if not kind.endswith("16") and kind not in TWO_TOWER_KINDS:
        export_patch_features(source, PIXELS[0], tmp_path / "patches.onnx")
        [actual] = OnnxGraph(tmp_path / "patches.onnx", batch_size=1)(PIXELS[rows])
        np.testing.assert_allclose(actual, patches[rows], atol=1e-4)
    text_path = tmp_path / "text.onnx"
    assert export_text_tower(source, text_path, tmp_path / "t.json") == (kind in TWO_TOWER_KINDS)
    if kind in TWO_TOWER_KINDS:
        tokens = backbone.text_tower.tokenise_texts(["soup"])
        [actual] = OnnxGraph(text_path)(tokens.numpy())
        np.testing.assert_allclose(actual, backbone.text_tower(tokens), atol=1e-4)


def test_transformer_patch_grid_matches_pixel_positions(tmp_path):
    backbone, modified_images = (
        save_backbone("transformers fp32", tmp_path).load_network(),
        IMAGES.clone(),
    )
    modified_images[:, :, :14, 28:42] = 1
    change = (
        backbone.extract_patch_features(modified_images) - backbone.extract_patch_features(IMAGES)
    ).norm(dim=3)[0]
    assert np.unravel_index(int(change.argmax()), change.shape) == (0, 2)


def test_signature_depends_on_weights_but_not_directory(register_custom_backbone, tmp_path):
    assert (
        register_custom_backbone(1).signature
        == register_custom_backbone(1).signature
        != register_custom_backbone(2).signature
    )
    assert register_custom_backbone().fetch_weights() is None
    source = save_backbone("timm fp32", directory := tmp_path / "weights")
    copied_source = source.with_weights_directory(
        shutil.copytree(source.fetch_weights(), tmp_path / "copy")
    )
    expected = source.load_network().extract_pooled_features(IMAGES)
    assert json.dumps(copied_source.signature) == json.dumps(
        find_backbone(str(directory), "any").signature
    )
    os.truncate(directory / "model.safetensors", 8)
    assert find_backbone(str(directory), "any").signature != source.signature
    torch.testing.assert_close(
        copied_source.load_network().extract_pooled_features(IMAGES), expected
    )


def test_registry_does_not_import_torch():
    program = "import sys, trainers.backbones.registry; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_timm_backbone_ends_with_timm_pooled_features(local_backbone):
    network = timm.create_model(
        f"local-dir:{local_backbone}", pretrained=True, num_classes=0
    ).eval()
    mean, deviation = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = network(((torch.tensor(PIXELS) / 255 - mean) / deviation).permute(0, 3, 1, 2))
    features, _ = (
        find_backbone(str(local_backbone), "backbone.name")
        .load_network()
        .extract_pooled_features(IMAGES)
    )
    torch.testing.assert_close(features[:, -expected.shape[1] :], expected)


def test_transformer_exports_and_parity_check_detects_mismatch(tmp_path):
    path = tmp_path / "backbone.onnx"
    export_backbone(save_backbone("transformers fp32", tmp_path), PIXELS, path)
    assert check_onnx_parity(path) < 1e-4
    assert [output.shape for output in OnnxGraph(path)(PIXELS[[0, 1, 0]])] == [(3, 32), (3, 48)]
    probe = get_probe_path(path)
    probe.write_bytes(probe.read_bytes()[:-3000] + bytes(3000))
    with pytest.raises(RuntimeError, match="differs from torch"):
        check_onnx_parity(path)
    check_int8(path, "MatMulInteger")


def check_int8(path, operation):
    """Assert that the quantised graph uses `operation`, is near fp32 and is batch-independent."""
    pixels = np.random.default_rng(1).integers(256, size=(8, 32, 48, 3), dtype=np.uint8)
    pixels[4:] //= 4
    fp32_outputs = OnnxGraph(path)(pixels)
    assert quantise_and_validate(path, pixels, np.arange(8)) > 0.99
    assert operation in {node.op_type for node in onnx.load(path).graph.node}
    batch_outputs, single_outputs = OnnxGraph(path)(pixels), OnnxGraph(path)(pixels[5:6])
    for fp32, int8, single in zip(fp32_outputs, batch_outputs, single_outputs, strict=True):
        assert np.linalg.norm(int8 - fp32) < 0.1 * np.linalg.norm(fp32)
        np.testing.assert_allclose(single, int8[5:6], atol=1e-5)


def test_convolutional_backbone_quantises_to_int8(local_backbone, tmp_path):
    export_backbone(
        find_backbone(str(local_backbone), "backbone.name"), PIXELS, tmp_path / "backbone.onnx"
    )
    check_int8(tmp_path / "backbone.onnx", "QLinearConv")


def test_directory_without_weights_error_names_setting(tmp_path):
    with pytest.raises(UserError, match=r"backbone\.name to it"):
        find_backbone(str(tmp_path), "backbone.name").load_network()


def test_exported_default_networks_match_torch(tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("resnet18", features_only=True)
    resnet = BackboneSource(RESNET, "", "", 0, lambda: Backbone(network))
    export_backbone(resnet, PIXELS, tmp_path / "pooled.onnx")
    actual = OnnxGraph(tmp_path / "pooled.onnx")(PIXELS[[1, 0, 1]])[0]
    np.testing.assert_allclose(
        actual, resnet.load_network().extract_pooled_features(IMAGES)[0][[1, 0, 1]], atol=1e-4
    )
    check_int8(tmp_path / "pooled.onnx", "QLinearConv")

    dino = replace(procedural.build_random_dino(4), name=DINO)
    export_patch_features(dino, PIXELS[0], tmp_path / "patches.onnx")
    [actual] = OnnxGraph(tmp_path / "patches.onnx", batch_size=1)(PIXELS)
    np.testing.assert_allclose(
        actual, dino.load_network().extract_patch_features(IMAGES), atol=1e-4
    )
