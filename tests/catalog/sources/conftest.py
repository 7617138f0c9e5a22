"""A fixture that reads a directory of empty image files with a label table."""

import pytest

from catalog.sources.dataset import LabelSettings, read_items
from dataset_helpers import THREE_FILE_NAMES


@pytest.fixture
def read_dataset(tmp_path):
    """Return a function that creates `files` and reads them with `table`: text, bytes or a path."""

    def create_and_read(table=None, files=THREE_FILE_NAMES, **settings):
        for name in files:
            (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "images" / name).touch()
        if isinstance(table, str | bytes):
            (tmp_path / "t.csv").write_bytes(table.encode() if isinstance(table, str) else table)
            table = tmp_path / "t.csv"
        return read_items(tmp_path / "images", LabelSettings(table=str(table or ""), **settings))

    return create_and_read
