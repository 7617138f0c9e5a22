"""Resumable writing and array-style reading of sharded arrays."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from catalog.runtime.errors import UserError
from catalog.runtime.parallel import Lazy
from catalog.runtime.resources import map_threaded
from catalog.runtime.shards import (
    list_shards,
    open_sharded_array,
    open_sharded_arrays,
    write_sharded_arrays,
)

VALUES = np.arange(1200, dtype=np.float32).reshape(200, 2, 3)
ROW_INDICES = st.integers(-200, 199)


def write_test_arrays(directory, mapper=map_threaded, failing_row=None):
    started_rows = []

    def compute_batch(rows):
        if rows.start == failing_row:
            raise KeyboardInterrupt
        started_rows.append(rows.start)
        return {"a": VALUES[rows], "b": VALUES[rows, 0, 0]}

    write_sharded_arrays(directory, len(VALUES), 40, compute_batch, mapper, lambda done_count: None)
    return sorted(started_rows)


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    write_test_arrays(directory := tmp_path_factory.mktemp("shards"))
    return open_sharded_arrays(directory)


@given(
    ROW_INDICES
    | st.slices(200)
    | st.lists(ROW_INDICES).map(lambda rows: np.array(rows, int))
    | st.just(VALUES[:, 0, 0] % 7 < 4)
)
def test_indexing_matches_ndarray(arrays, key):
    np.testing.assert_array_equal(arrays["a"][key], VALUES[key], strict=True)
    np.testing.assert_array_equal(arrays["a"][key, ..., 1], VALUES[key][..., 1], strict=True)
    np.testing.assert_array_equal(arrays["b"][key], VALUES[:, 0, 0][key], strict=True)


def test_resume_writes_only_incomplete_shards(tmp_path):
    (tmp_path / "a.npy").write_text("partial output of an earlier release")
    with pytest.raises(KeyboardInterrupt):
        write_test_arrays(tmp_path, failing_row=168)
    assert write_test_arrays(tmp_path) == [128, 168, 192]
    shutil.rmtree(list_shards(tmp_path)[1].directory)
    assert write_test_arrays(tmp_path) == [64, 104]
    assert not (tmp_path / "a.npy").exists()
    np.testing.assert_array_equal(open_sharded_array(tmp_path / "a.npy"), VALUES)


def test_shard_writes_are_idempotent_and_return_only_row_counts(tmp_path):
    results = []

    def map_twice(function, jobs):
        results.extend([function(job), function(job)][1] for job in jobs)
        return results

    write_test_arrays(tmp_path, map_twice)
    assert results == [64, 64, 64, 8] and len(list((tmp_path / "shards").iterdir())) == 4
    np.testing.assert_array_equal(rows := open_sharded_array(tmp_path / "a.npy"), VALUES)
    (list_shards(tmp_path)[2].directory / "a.npy").write_bytes(b"")
    with pytest.raises(UserError, match="truncated"):
        rows[130]
    with pytest.raises(IndexError):
        rows[200]


def test_lazy_value_is_cached_and_not_pickled():
    lazy = Lazy(list, "ab")
    lazy.value.append("c")
    assert (lazy.value, pickle.loads(pickle.dumps(lazy)).value) == (["a", "b", "c"], ["a", "b"])
