"""Block-wise table reading, and the Arrow equivalents of Python string operations."""

import tracemalloc
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from catalog.labels import column, strings, text
from catalog.labels.formats import limits, rows
from catalog.labels.strings import StringArray
from catalog.runtime.errors import UserError
from catalog.sources import lookup, name_variants
from catalog.sources.dataset import LabelSettings, read_items
from dataset_helpers import get_label_lists, has_note

FILES = [f"box/{number:02}.jpg" for number in range(60)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "TEXT_BLOCK_SIZE", 32)
    monkeypatch.setattr(rows, "VALUES_PER_BLOCK", 32)
    for module in (strings, column):
        monkeypatch.setattr(module, "STRING_BATCH_SIZE", 7)
    monkeypatch.setattr(rows, "MIN_BLOCK_ROWS", 1)
    monkeypatch.setattr(lookup, "LOOKUP_BATCH_SIZE", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_late_blocks_are_parsed_like_first_block(read_dataset, small_blocks, encoding):
    lines = ["file,label,n", *(f"{file},Cat,{n}.0" for n, file in enumerate(FILES[:55]))]
    lines += ["file,label,n", '55,"é\r\né" ,NA', "", "BOX\\56.JPG,cat", "box/57.jpg,Cat,7,"]
    lines += ["box/00.jpg,Cat,0.0", "Total,,9.0"]
    dataset = read_dataset("\r\n".join(lines).encode(encoding), FILES)
    assert get_label_lists(dataset)[54:] == [["Cat"], ["é é"], ["Cat"], ["Cat"], [], []]
    assert dataset.items.columns["n"].to_pylist() == [*range(55), None, None, 7, None, None]
    assert has_note(dataset, "Padded short rows", "61")
    assert has_note(dataset, "Duplicate rows", "box/00.jpg")
    with pytest.raises(UserError, match=r"Rows 2 and 65 .* its n is '0' in one and '1'"):
        read_dataset("\r\n".join([*lines, "box/00.jpg,Cat,1"]).encode(encoding), FILES)


def test_parquet_lists_across_batches(read_dataset, small_blocks, tmp_path):
    lists = [[['a"', "é"], None, [], ["é"]][row % 4] for row in range(60)]
    pq.write_table(pa.table({"file": FILES, "tags": lists}), tmp_path / "t.parquet")
    items = read_dataset(tmp_path / "t.parquet", FILES).items
    assert items.labels.to_dense().tolist() == [[1, 1], [-1, -1], [0, 0], [0, 1]] * 15
    assert items.columns["tags"].to_pylist()[-4:] == ['["a\\"", "é"]', None, "[]", '["é"]']


def test_row_limit_is_checked_before_parsing(read_dataset, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 100)
    with pytest.raises(UserError, match="exceeds the limit of 100 rows"):
        read_dataset('file,v\na,"x"y\n' + "b,y\n" * 200)


def test_arrow_name_normalisation_matches_python():
    prefixes = ["", "./", "A/b.c/", "C:\\É\\", "http://h/%41//", "/"]
    names = [
        *map("".join, product(prefixes, ["", "X", "ß  y", "jpg"], ["", ".JPG", ".a", ".png.gif"]))
    ]
    name_array = StringArray(names)
    assert name_variants.normalise_paths(name_array) == [*map(name_variants.normalise_path, names)]
    assert name_variants.strip_image_suffixes(name_array) == [
        *map(name_variants.strip_image_suffix, names)
    ]
    assert name_variants.get_normalised_stems(name_array) == [
        *map(name_variants.get_normalised_stem, names)
    ]
    assert name_variants.get_parent_paths(name_array) == [name.rpartition("/")[0] for name in names]


def test_no_python_object_is_allocated_per_row(tmp_path, monkeypatch):
    monkeypatch.setattr(strings, "STRING_BATCH_SIZE", 2000)
    files = [f"box/{number}.jpg" for number in range(50_000)]
    cells = {"file": [*files[1:], "gone.jpg"], "tags": ["a|b", "c"] * 25_000, "who": files}
    pq.write_table(pa.table(cells), table := tmp_path / "t.parquet")
    listing, settings = (
        (StringArray(files), []),
        LabelSettings(table=str(table), group_column="who"),
    )
    tracemalloc.start()
    try:
        items = read_items(tmp_path, settings, listing).items
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert items.labels.present.sum(0).tolist() == [25_000, 25_000, 24_999]
    assert peak < 250 * len(files)
