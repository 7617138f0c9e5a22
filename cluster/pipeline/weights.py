"""Download network weights once and copy them to storage that all workers can read."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from catalog.runtime.atomic import write_directory_atomically
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from trainers.backbones.registry import BackboneSource


@dataclass(frozen=True)
class WeightCache:
    shared_directory: Path | None
    """A directory that all nodes share, or None if the workers run on this machine."""
    _shared_paths: dict[str | Path, Path | None] = field(default_factory=dict)
    """Shared paths by local path or network name. A sweep's trials inherit the driver's."""

    def share_path(self, path: Path) -> Path:
        """Return a path at which workers can read the weights file or directory `path`."""
        if path not in self._shared_paths:
            self._shared_paths[path] = (
                _copy_weights(path, self.shared_directory) if self.shared_directory else path
            )
        return self._shared_paths[path] or path

    def share_backbone(self, source: BackboneSource) -> BackboneSource:
        """Download the weights of `source`, and return a source that loads the shared copy."""
        if source.name not in self._shared_paths:
            directory = source.fetch_weights()
            self._shared_paths[source.name] = directory and self.share_path(directory)
        shared_path = self._shared_paths[source.name]
        return source.with_weights_directory(shared_path) if shared_path else source


def _copy_weights(path: Path, cache_directory: Path) -> Path:
    """Copy `path` into a fingerprint-named subdirectory, unless present, and return the copy."""
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    signatures = [(file.name, get_file_signature(file)) for file in files]
    destination = cache_directory / compute_fingerprint(signatures)
    if not destination.exists():
        with write_directory_atomically(destination) as partial_directory:
            for file in files:
                shutil.copyfile(file, partial_directory / file.name)
    return destination if path.is_dir() else destination / path.name
