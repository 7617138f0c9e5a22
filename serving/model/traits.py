"""Store the configuration and results of `eyespot measure` in a model directory."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock
from safetensors.numpy import load_file

from catalog.runtime.atomic import restore_directory, write_arrays, write_directory_atomically
from catalog.runtime.fingerprints import compute_fingerprint
from serving.collection.collection import Collection
from serving.collection.manifest import (
    ChecksumManifest,
    compute_checksums,
    get_manifest_mtime,
    verify_manifest,
    write_manifest,
)
from serving.model.inference.graph import OnnxGraph
from studies.traits.marks import MarkDetector, MarkMetadata
from studies.traits.measurement import MeasurementConfig
from studies.traits.palette import Palette

TRAITS_DIRECTORY = "traits"
"""A subdirectory of the model directory that the model's checksums do not cover."""
MARK_NETWORK_FILE, MAPS_FILE = "marks.onnx", "maps.safetensors"
MEASUREMENTS_FILE = "measured.parquet"
EXPECTED_MARKS_KEY, DIGEST_COLUMN = "expected", "digest"


class TraitManifest(ChecksumManifest, frozen=True):
    """The contents of the traits directory's manifest.json."""

    format: int = 1
    palette: Palette | None = None
    regions: tuple[str, ...] = ()
    marking: MarkMetadata | None = None
    kit: str = ""
    """A fingerprint of the palette, regions and mark detector."""
    calibration: str = ""
    """A fingerprint of the scale and colour standard."""


@dataclass(frozen=True)
class TraitStore:
    """Reads and writes a model's traits directory, which need not exist yet."""

    directory: Path
    _table_by_mtime: dict[int | None, pa.Table] = field(default_factory=dict, compare=False)

    def load_config(self) -> MeasurementConfig:
        """Return the stored palette, regions and mark detector, each empty if there is none."""
        manifest, mark_detector = self._load_manifest(), None
        maps = load_file(self.directory / MAPS_FILE) if manifest.kit else {}
        regions = {name: maps[str(index)] for index, name in enumerate(manifest.regions)}
        if manifest.marking:
            network = load_mark_network(self.directory)
            mark_detector = MarkDetector(manifest.marking, maps[EXPECTED_MARKS_KEY], network)
        return MeasurementConfig(manifest.palette, regions, mark_detector)

    def load_palette(self) -> Palette | None:
        return self._load_manifest().palette

    def load_measurements(self) -> pa.Table:
        """Return DIGEST_COLUMN and the trait columns, or no columns if nothing is measured."""
        mtime, path = get_manifest_mtime(self.directory), self.directory / MEASUREMENTS_FILE
        if (table := self._table_by_mtime.get(mtime)) is None:
            has_table = MEASUREMENTS_FILE in self._load_manifest().checksums
            table = pq.ParquetFile(path).read() if has_table else pa.table({})
            self._table_by_mtime.clear()
            self._table_by_mtime[mtime] = table
        return table

    def save_measurements(
        self,
        config: MeasurementConfig,
        calibration: str,
        network_directory: Path | None,
        table: pa.Table,
    ) -> str:
        """Store `config` and `table`, which has DIGEST_COLUMN followed by the trait columns.

        `network_directory` holds a newly trained mark network; None keeps the stored one. Stored
        rows are merged with `table` only if `config` and the `calibration` fingerprint both match.
        Return a warning if stored or new traits were discarded, and otherwise "".
        """
        detector, warning = config.mark_detector, ""
        mark_metadata = detector.metadata if detector else None
        maps = {str(index): mask for index, mask in enumerate(config.regions.values())}
        maps |= {EXPECTED_MARKS_KEY: detector.prior_maps} if detector else {}
        fingerprint = compute_fingerprint(config.palette, [*config.regions], mark_metadata, maps)
        with (
            FileLock(self.directory.with_name(".traits.lock")),
            write_directory_atomically(self.directory) as new_directory,
        ):
            if MEASUREMENTS_FILE in (old_manifest := self._load_manifest()).checksums:
                old_table = pq.ParquetFile(self.directory / MEASUREMENTS_FILE).read()
                digests = table[DIGEST_COLUMN].combine_chunks()
                old_rows = old_table.filter(pc.invert(pc.is_in(old_table[DIGEST_COLUMN], digests)))
                if (old_manifest.kit, old_manifest.calibration) == (fingerprint, calibration):
                    table = pa.concat_tables([table, old_rows], promote_options="permissive")
                elif old_manifest.kit == fingerprint and len(old_rows):
                    table, calibration = old_table, old_manifest.calibration
                    warning = (
                        "The model keeps its earlier traits, and not these: the earlier ones were "
                        "measured with another scale or colour standard."
                    )
                elif len(old_rows):
                    warning = (
                        f"The model no longer has traits for {len(old_rows):,} of its images: they "
                        "were measured with another palette, regions or marks. Measure them again."
                    )
            if len(table):
                pq.write_table(table, new_directory / MEASUREMENTS_FILE)
            if mark_metadata:
                network_path = (network_directory or self.directory) / MARK_NETWORK_FILE
                shutil.copyfile(network_path, new_directory / MARK_NETWORK_FILE)
            write_arrays(new_directory / MAPS_FILE, maps)
            manifest = TraitManifest(
                checksums=compute_checksums(new_directory),
                palette=config.palette,
                regions=tuple(config.regions),
                marking=mark_metadata,
                kit=fingerprint,
                calibration=calibration,
            )
            write_manifest(new_directory, manifest)
        return warning

    def _load_manifest(self) -> TraitManifest:
        restore_directory(self.directory)
        if not self.directory.exists():
            return TraitManifest(checksums={})
        recovery_hint = f"Delete {self.directory}, and measure again."
        return verify_manifest(self.directory, TraitManifest, recovery_hint)


def align_traits(collection: Collection, measurements: pa.Table) -> pa.Table:
    """Return the traits with one row per item of `collection`, null for unmeasured items."""
    if not measurements.num_columns:
        return measurements
    digests = measurements[DIGEST_COLUMN].combine_chunks()
    rows = pc.index_in(collection.entries[DIGEST_COLUMN], digests)
    return measurements.drop_columns(DIGEST_COLUMN).take(rows)


def load_mark_network(directory: Path) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that runs the mark network in `directory`, on one thread per call."""
    graph = OnnxGraph(directory / MARK_NETWORK_FILE, batch_size=1, thread_count=1)
    return lambda planes: graph(planes)[0]
