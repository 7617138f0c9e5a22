"""Load the model that `ladder.init` names, whose weights initialise a fit's ladder."""

from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from catalog.images.frames import FrameSize
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from cluster.tracking.registry import resolve_model_path
from serving.collection.manifest import get_manifest_mtime, verify_manifest
from serving.model import manifest
from trainers.ladder.settings import LadderSettings


@dataclass(frozen=True)
class InitialModel:
    """The ladder weights, input frame, architecture, atlas and region that a fit inherits."""

    weights_path: Path
    checksum: str
    frame: FrameSize
    architecture: dict[str, bool | int | str | tuple[int, ...]]
    atlas_directory: Path | None
    region_path: Path | None


@lru_cache(maxsize=8)
def _read_initial_model(location: str, directory: Path, mtime: int | None) -> InitialModel:
    """Verify and describe the model in `directory`. `mtime` serves only as a cache key.

    The result is cached because verification reads every file, and a sweep calls this per trial.
    """
    metadata = verify_manifest(directory, manifest.ModelManifest)
    if not (metadata.design and metadata.preparation.ladder_frame):
        raise UserError(
            f"{location} has no {manifest.LADDER_WEIGHTS_FILE} to initialise the ladder from. "
            "Refit it with ladder.enabled=true, or set ladder.init to another model."
        )
    return InitialModel(
        directory / manifest.LADDER_WEIGHTS_FILE,
        metadata.checksums[manifest.LADDER_WEIGHTS_FILE],
        metadata.preparation.ladder_frame,
        {"linear_heads": False, "components": 0} | metadata.design,
        directory / manifest.ATLAS_DIRECTORY if metadata.preparation.atlas else None,
        directory / manifest.REGION_FILE if manifest.REGION_FILE in metadata.checksums else None,
    )


def load_initial_model(
    settings: LadderSettings, explicit_names: Container[str]
) -> tuple[LadderSettings, InitialModel]:
    """Return `settings` updated with the architecture of `settings.init`, and that model.

    Raise UserError if a setting in `explicit_names`, the dotted names that the user set, conflicts
    with the model's architecture.
    """
    if not settings.enabled:
        raise UserError("ladder.init requires ladder.enabled=true. Enable it, or omit ladder.init.")
    path = expand_user(resolve_model_path(settings.init)).resolve()
    directory = manifest.find_model_directory(path)
    model = _read_initial_model(settings.init, directory, get_manifest_mtime(directory))
    for name, value in model.architecture.items():
        if f"ladder.{name}" in explicit_names and getattr(settings, name) != value:
            raise UserError(
                f"{settings.init} has ladder.{name}={value}, which cannot be changed when it is "
                f"used as ladder.init. Omit ladder.{name}."
            )
    init = (
        settings.init if manifest.is_registry_uri(settings.init) else str(model.weights_path.parent)
    )
    return settings.model_copy(update=model.architecture | {"init": init}), model
