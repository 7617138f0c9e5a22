"""StringArray and SplitArray, compared with the list and ndarray that they replace."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

from catalog.labels.items import TEST, TRAIN, SplitArray
from catalog.labels.strings import StringArray
from catalog.runtime import fingerprints
from catalog.runtime.fingerprints import compute_fingerprint

NAMES = ["b.png", 'é/"x".png', "", "a.png", "b.png"]
SPLIT = np.array(["train", "test", "validation", "train", "test"], "U10")


@pytest.mark.parametrize("source", [NAMES, pa.chunked_array([NAMES[:2], [], NAMES[2:]], "utf8")])
def test_string_array_behaves_like_list(source):
    names = StringArray(source)
    assert names == NAMES == list(names) == np.array(names).tolist() and names != NAMES[::-1]
    for index in (0, -1, np.int32(1), slice(1, 4), slice(None, None, -2), slice(9, None)):
        assert names[index] == NAMES[index]
    for rows in ([1, 3], [4, 0, -2, 0], []):
        assert names.take(rows) == [NAMES[row] for row in rows]
    assert (names.index("b.png"), names.index("b.png", 1), names.count("b.png")) == (0, 4, 2)
    assert "a.png" in names and not any(value in names for value in ("a", "\udc80", 1))
    assert ["x"] + names + ["y"] == ["x", *NAMES, "y"]  # noqa: RUF005
    assert names.isin(["b.png", "c"]).tolist() == [True, False, False, False, True]
    with pytest.raises(IndexError):
        names[5]


def test_string_array_is_zero_copy_and_pickles_only_its_slice():
    arrow = pa.array(map(str, range(10_000)))
    names = StringArray(arrow)
    assert names.arrow.chunk(0).buffers()[2].address == arrow.buffers()[2].address
    assert len(pickled := pickle.dumps(names[500:502])) < 1000
    assert pickle.loads(pickled) == ["500", "501"]


def test_split_array_behaves_like_ndarray():
    split = pickle.loads(pickle.dumps(SplitArray(SPLIT)))
    assert split.codes.nbytes == 5 and split[1] == TEST
    assert split[[2, 0]].tolist() == pa.array(split[[2, 0]]).to_pylist() == ["validation", TRAIN]
    np.testing.assert_array_equal(split == TEST, SPLIT == TEST)
    np.testing.assert_array_equal(split[1:] != TRAIN, SPLIT[1:] != TRAIN)
    with pytest.raises(ValueError, match="one of"):
        SplitArray(["tset"])


def test_fingerprints_match_stored_values(monkeypatch):
    monkeypatch.setattr(fingerprints, "BATCH_SIZE", 2)
    table = pa.table({"n": [1.5, None, 2], "é": ["a", "b", None]})
    expected = compute_fingerprint(
        (NAMES, SPLIT, table.to_pydict(), [], [(name, 1) for name in NAMES])
    )
    parts = StringArray(NAMES), SplitArray(SPLIT), table, iter([]), ((name, 1) for name in NAMES)
    assert compute_fingerprint(parts) == expected == "af446a85c071e284"
