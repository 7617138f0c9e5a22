"""Dataset preprocessing and synthetic specimen rendering."""

import hashlib

import numpy as np
import pytest

from catalog.images.codec import encode_image
from catalog.preprocessing.dataset import PreprocessedDataset, plan_from_sample
from catalog.preprocessing.preprocessor import DataSettings, Preprocessor
from catalog.preprocessing.shard_writer import preprocess_dataset
from catalog.preprocessing.views import make_backbone_view_request, make_ladder_view_request
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from catalog.sources.source import create_directory_source
from catalog.synthetic.demo import write_specimens
from catalog.synthetic.moths import FACTOR_NAMES, render_specimen
from s3_server import encode_grey_png

VIEWS = {"ladder": make_ladder_view_request(16), "backbone": make_backbone_view_request(32)}


def build_dataset(root, files, views=VIEWS, name="dataset"):
    plan = plan_from_sample(root, files, None, DataSettings(), views, NullProgress())
    (root / name).mkdir()
    preprocess_dataset(
        create_directory_source(root, files), Preprocessor(plan), root / name, NullProgress()
    )
    return PreprocessedDataset(root / name)


def test_fingerprint_covers_every_view(tmp_path):
    # The one-pixel change is visible at 64 pixels, but not in the ladder's 8-pixel view.
    views = {"ladder": make_ladder_view_request(8), "detail": make_backbone_view_request(64)}
    manifests = []
    for pixel_offset in (0, 8):
        pixels = np.full((64, 64, 3), 100, np.uint8)
        pixels[20, 20] += pixel_offset
        (tmp_path / "a.png").write_bytes(encode_image(pixels))
        dataset = build_dataset(tmp_path, ["a.png"], views, f"dataset{pixel_offset}")
        np.testing.assert_array_equal(dataset.open_pixels("detail")[0], pixels)
        manifests.append(dataset.manifest)
    assert manifests[0].digests["ladder"] == manifests[1].digests["ladder"]
    assert manifests[0].fingerprint != manifests[1].fingerprint


def test_unreadable_file_keeps_rows_aligned(tmp_path):
    for index in range(5):
        data = encode_image(np.full((30, 60, 3), 40 * index, np.uint8))
        (tmp_path / f"{index}.png").write_bytes(data[:60] if index == 2 else data)
    dataset = build_dataset(tmp_path, [f"{index}.png" for index in range(6)])
    assert dataset.read_records()["file"].to_pylist() == ["0.png", "1.png", "3.png", "4.png"]
    assert [file for file, _ in dataset.manifest.skipped] == ["2.png", "5.png"]
    assert dataset.open_pixels("ladder").shape == (4, 12, 24, 4)
    assert dataset.open_pixels("ladder")[:, 6, 12, 0].tolist() == [0, 40, 120, 160]
    assert dataset.open_pixels("backbone")[:, 8, 20, 0].tolist() == [0, 40, 120, 160]
    assert dataset.manifest.opaque


def test_directory_without_readable_images_is_rejected(tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(UserError, match=r"a\.png \(the file is empty"):
        build_dataset(tmp_path, ["a.png"])


def test_every_factor_changes_pixels_and_only_shape_factors_change_alpha():
    base_factors = np.full(len(FACTOR_NAMES), 0.6)
    for index, name in enumerate(FACTOR_NAMES):
        changed_factors = base_factors.copy()
        changed_factors[index] = 0.95
        changed = render_specimen(base_factors) != render_specimen(changed_factors)
        assert changed.any(), name
        assert changed[..., 3].any() == (name in ("span", "hindwing")), name


def test_files_unreadable_on_worker_are_preprocessed_locally(tmp_path):
    images, _ = write_specimens(tmp_path, 3)

    def map_without_source(function, jobs):
        images.rename(tmp_path / "unmounted")
        results = [*map(function, jobs)]
        (tmp_path / "unmounted").rename(images)
        return iter(results)

    files = sorted(path.name for path in images.iterdir())
    plan = plan_from_sample(images, files, None, DataSettings(), VIEWS, NullProgress())
    preprocess_dataset(
        create_directory_source(images, files),
        Preprocessor(plan),
        tmp_path,
        NullProgress(),
        map_without_source,
    )
    assert PreprocessedDataset(tmp_path).read_records()["file"].to_pylist() == files


def test_resumed_preprocessing_matches_single_file_digest(tmp_path, monkeypatch):
    monkeypatch.setattr("catalog.runtime.shards.MAX_SHARD_SIZE", 2)
    files, started_rows = [f"{index}.png" for index in range(7)], []
    for index, file in enumerate(files):
        (tmp_path / file).write_bytes(b"broken" if index in (2, 3, 5) else encode_grey_png(index))
    preprocessor = Preprocessor(
        plan_from_sample(tmp_path, files, None, DataSettings(), VIEWS, NullProgress())
    )

    def map_then_interrupt(function, jobs):
        yield function(jobs[2])
        raise KeyboardInterrupt

    def map_and_record(function, jobs):
        started_rows.extend(job.start for job in jobs if isinstance(job, slice))
        return map(function, jobs)

    source, output_directory = create_directory_source(tmp_path, files), tmp_path / "dataset"
    with pytest.raises(KeyboardInterrupt):
        preprocess_dataset(
            source, preprocessor, output_directory, NullProgress(), map_then_interrupt
        )
    preprocess_dataset(source, preprocessor, output_directory, NullProgress(), map_and_record)
    assert started_rows == [0, 2, 6]
    dataset = PreprocessedDataset(output_directory)
    assert dataset.read_records(slice(1, 3))["file"].to_pylist() == ["1.png", "4.png"]
    pixels = np.array(dataset.open_pixels("ladder"))
    assert pixels[:, 0, 0, 0].tolist() == [0, 1, 4, 6]
    assert dataset.manifest.digests["ladder"] == hashlib.sha256(pixels).hexdigest()
