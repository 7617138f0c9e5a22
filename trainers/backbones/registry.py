"""Resolve a backbone name to the hub, a directory or registered code, without importing torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from catalog.runtime.errors import UserError, get_first_line
from trainers.backbones import OPEN_CLIP_WEIGHTS_FILE

if TYPE_CHECKING:
    from trainers.backbones.interface import Backbone

RESNET, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
CLIP, SIGLIP = "timm/vit_base_patch32_clip_224.openai", "google/siglip-base-patch16-224"
EFFICIENTNET = "timm/efficientnet_lite0.ra_in1k"
BACKBONE_FLOPS_PER_PIXEL = {RESNET: 72e3, DINO: 245e3, CLIP: 176e3, SIGLIP: 706e3}
"""Any other network is assumed to cost as much as DINOv2."""
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", OPEN_CLIP_WEIGHTS_FILE)
MAX_HUB_TIMEOUT_SECONDS = 300
_OFFLINE_ALTERNATIVES = {
    "backbone.name": " backbone.name=ladder needs no download.",
    "atlas.backbone": " atlas.backbone=none needs no download.",
}


@dataclass(frozen=True)
class BackboneSource:
    """A picklable description from which any process can load a backbone."""

    name: str
    setting_name: str
    """The setting that selected this backbone, for error messages."""
    version: str
    """A registered network's version, or the names, sizes and mtimes of a directory's files."""
    flops_per_pixel: float
    """Floating-point operations per input pixel."""
    build: "Callable[[], Backbone] | None" = None
    weights_directory: Path | None = None
    """A copy of the weights, loaded instead of `name`."""

    @property
    def signature(self) -> list[str]:
        """A cache key that changes with the weights, but not when they are downloaded or copied."""
        return [self.name, self.version]

    def load_network(self) -> "Backbone":
        """Return the network, frozen and in fp32, downloading its weights if necessary.

        Raise UserError if the weights cannot be downloaded or read.
        """
        from trainers.backbones.loader import load_backbone

        if self.build:
            backbone = self.build()
        else:
            location = str(self.weights_directory or self.name)
            with self._translate_load_errors():
                _limit_hub_timeouts()
                if not (directory := find_cached_directory(location)):
                    _check_hub_repository(location)
                backbone = load_backbone(location, directory)
        return backbone.float().eval().requires_grad_(False)

    def fetch_weights(self) -> Path | None:
        """Return the weights' directory, downloading if necessary; None if registered."""
        if self.build or self.weights_directory:
            return self.weights_directory
        if not find_cached_directory(self.name):
            self.load_network()
        return find_cached_directory(self.name)

    def with_weights_directory(self, directory: Path) -> "BackboneSource":
        return replace(self, weights_directory=Path(directory))

    @contextmanager
    def _translate_load_errors(self) -> Iterator[None]:
        """Convert any error in downloading or reading weights to a UserError that gives the fix."""
        try:
            yield
        # The hub client, its HTTP library, timm, transformers and safetensors share no base class.
        except Exception as error:
            setting = self.setting_name
            raise UserError(
                f"Cannot load {setting}={self.name}: {get_first_line(error) or repr(error)}\n"
                "Check the name and the network connection. Or run `hf download NAME --local-dir "
                f"DIRECTORY` on a connected machine, copy DIRECTORY here and set {setting} to "
                f"it.{_OFFLINE_ALTERNATIVES.get(setting, '')}"
            ) from None


def _limit_hub_timeouts() -> None:
    """Cap the hub's timeouts, which override each call's. A huge value overflows in `select`."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_HUB_TIMEOUT_SECONDS))


def _check_hub_repository(name: str) -> None:
    """Send one request, since a download would retry an unreachable hub for a minute or more."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # An OpenCLIP repository may have no config.json.
    with suppress(RemoteEntryNotFoundError):
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=10)


_registered: dict[str, BackboneSource] = {}


def register_backbone(
    name: str, build: "Callable[[], Backbone]", *, version: str | int, operations: float
) -> None:
    """Register `build` under `name`, so that settings such as backbone.name can select it.

    `build` must return the same weights on every call. Change `version` when the weights or the
    code change, so that dependent stages run again. `operations` is the number of floating-point
    operations per pixel, for the dry run's estimate.
    """
    _registered[name] = BackboneSource(name, "", str(version), operations, build)


def find_backbone(name: str, setting_name: str) -> BackboneSource:
    """Resolve `name` as a registered name, a directory or a hub name, in that order.

    Nothing is downloaded. `setting_name` is the setting that error messages name.
    """
    if name in _registered:
        return replace(_registered[name], setting_name=setting_name)
    files = sorted(filter(Path.is_file, Path(name).iterdir())) if Path(name).is_dir() else []
    version = " ".join(f"{f.name}:{f.stat().st_size}:{f.stat().st_mtime_ns}" for f in files)
    flops_per_pixel = BACKBONE_FLOPS_PER_PIXEL.get(name, BACKBONE_FLOPS_PER_PIXEL[DINO])
    return BackboneSource(name, setting_name, version, flops_per_pixel)


def find_cached_directory(name: str) -> Path | None:
    """Return the local directory that holds the weights of `name`, or None if there is none."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):
        for file in WEIGHT_FILES:
            if isinstance(cached_path := try_to_load_from_cache(name, file), str):
                return Path(cached_path).parent
    return None


def is_cached(name: str) -> bool:
    """Return whether the network `name` can be loaded without a download."""
    return name in _registered or find_cached_directory(name) is not None


def is_hub_name(name: str) -> bool:
    return name not in _registered and not Path(name).is_dir()
