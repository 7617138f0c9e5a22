"""A pretrained network that cannot be fetched or opened stops a fit before its first stage."""

import shutil
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

import eyespot
from trainers.backbones.registry import DINO, MAX_HUB_TIMEOUT_SECONDS, RESNET, find_backbone


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock())


def assert_no_stage_started(run):
    assert not [path for path in run.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    "setting", ["backbone.name", "atlas.backbone", "ladder.guide", "on_atlas.ladder.guide"]
)
def test_truncated_weights_stop_the_fit(setting, local_backbone, specimens, tmp_path):
    corrupt_backbone = shutil.copytree(local_backbone, tmp_path / "damaged")
    weights = corrupt_backbone / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    settings = {"backbone.name": str(local_backbone), setting: str(corrupt_backbone)}
    with pytest.raises(eyespot.UserError, match=f"Cannot load {setting.removeprefix('on_atlas.')}"):
        eyespot.fit(specimens[0], tmp_path / "run", settings=settings)
    assert_no_stage_started(tmp_path / "run")


def test_any_download_error_stops_the_fit(empty_cache, monkeypatch, specimens, tmp_path):
    failure = Mock(side_effect=OverflowError("timeout is too large"))
    monkeypatch.setattr("huggingface_hub.list_repo_files", failure)
    with pytest.raises(eyespot.UserError, match=f"atlas.backbone={DINO}: timeout is too large"):
        eyespot.fit(specimens[0], tmp_path / "run")
    assert_no_stage_started(tmp_path / "run")


def test_huge_hub_timeouts_are_limited(empty_cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 7)
    monkeypatch.setattr("trainers.backbones.loader.load_backbone", Mock())
    find_backbone(RESNET, "backbone.name").load_network()
    timeouts = constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT
    assert timeouts == (MAX_HUB_TIMEOUT_SECONDS, 7)
