"""Duplicates that a fit detects share a group and a split."""

import shutil

import numpy as np
import pytest
from PIL import Image

from catalog.preprocessing.dataset import PreprocessedDataset, plan_from_sample
from catalog.preprocessing.preprocessor import DataSettings, Preprocessor
from catalog.preprocessing.shard_writer import preprocess_dataset
from catalog.preprocessing.views import make_ladder_view_request
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import LabelSettings, read_items
from catalog.sources.factory import open_source
from catalog.synthetic.demo import write_specimens
from cluster.pipeline import duplicates
from cluster.pipeline.context import FitInputs
from cluster.presets.loader import load_run_config


@pytest.fixture(scope="module")
def select_items(tmp_path_factory):
    """Return a function that selects a fit's items: 12 moths, then two copies in the test split."""
    directory, progress = tmp_path_factory.mktemp("duplicates"), NullProgress()
    images, _ = write_specimens(directory, 12)
    shutil.copy(images / "moth0000.png", images / "x-identical.png")
    with Image.open(images / "moth0001.png") as image:
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(images / "x-mirrored.png")
    (table := directory / "splits.csv").write_text(
        "file,split\nx-identical.png,test\nx-mirrored.png,test\n"
    )
    source, views = open_source(images), {"ladder": make_ladder_view_request(16)}
    plan = plan_from_sample(source, source.files, None, DataSettings(), views, progress)
    (output_directory := directory / "pack").mkdir()
    preprocess_dataset(source, Preprocessor(plan), output_directory, progress)

    def select_usable_items(**labels):
        config = load_run_config("demo", None, {"labels": labels})
        inputs = FitInputs(source, read_items(source, LabelSettings(table=str(table))))
        return inputs.select_usable_items(PreprocessedDataset(output_directory), config, progress)

    return select_usable_items


def test_duplicates_of_test_images_are_grouped_and_held_out(select_items):
    items = select_items()
    assert items.groups.tolist() == [*range(12), 0, 1]
    assert items.get_split_rows("test").tolist() == [0, 1, 12, 13]


def test_duplicate_search_is_cached(select_items, monkeypatch):
    expected = select_items().groups
    monkeypatch.setattr(duplicates, "find_duplicate_findings", pytest.fail)
    np.testing.assert_array_equal(select_items().groups, expected)


def test_large_dataset_groups_identical_files(select_items, monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_COMPARED_IMAGES", 10)
    assert select_items().get_split_rows("test").tolist() == [0, 12, 13]


def test_grouping_can_be_disabled(select_items):
    assert select_items(group_duplicates=False).groups.tolist() == [*range(14)]
