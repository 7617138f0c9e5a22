"""Distances and the approximate index, compared with SciPy and brute force."""

import faiss
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from index.ann import AnnIndex, build_tuned_index
from index.spaces import VectorSpace
from index.templates import l2_normalise


@pytest.fixture(scope="module")
def sample_vectors():
    """Vectors whose variance decays with the dimension index, like that of real features."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal((12_050, 48)) * 0.9 ** np.arange(48) + 0.1).astype(np.float32)


@pytest.mark.parametrize("power", [0.5, 1, 2, 3, 16])
def test_minkowski_distances_match_scipy(sample_vectors, power):
    vectors, allowed = sample_vectors[1:300, :10], np.arange(299) % 3 > 0
    distances = cdist(sample_vectors[:1, :10], vectors, "minkowski", p=power)[0]
    space = VectorSpace(vectors, False, power)
    rows = space.find_nearest(sample_vectors[0, :10], 7, allowed)
    assert rows.tolist() == [row for row in distances.argsort() if allowed[row]][:7]
    expected = 1 / (1 + distances[rows] / 10 ** (1 / power))
    np.testing.assert_allclose(
        space.compute_similarities(sample_vectors[0, :10], rows), expected, rtol=1e-5
    )


@pytest.mark.parametrize("cosine", [True, False])
def test_recall_target_is_met_for_any_filter_selectivity(sample_vectors, cosine):
    queries, vectors = np.split(l2_normalise(sample_vectors) if cosine else sample_vectors, [50])
    index = build_tuned_index(vectors, cosine, 0.95)
    assert index.scan_budget < len(vectors) / 2
    space, distances = VectorSpace(vectors, cosine, 2, index), cdist(queries, vectors)
    for count in (12_000, 1200, 120, 12):
        allowed = np.zeros(len(vectors), bool)
        allowed[np.argsort(vectors[:, 0])[:count]] = True
        expected_rows = np.where(allowed, distances, np.inf).argsort(1)[:, :10]
        result_rows = [space.find_nearest(query, 10, allowed) for query in queries]
        assert {len(rows) for rows in result_rows} == {10}
        assert (
            np.mean([np.isin(*pair) for pair in zip(expected_rows, result_rows, strict=True)])
            >= 0.95
        )
    assert len(space.find_nearest(queries[0], 9000, np.ones(len(vectors), bool))) == 9000


def test_higher_recall_target_increases_scan_budget(sample_vectors):
    low_index, high_index = (
        build_tuned_index(sample_vectors, False, recall) for recall in (0.5, 0.999)
    )
    assert low_index.scan_budget < high_index.scan_budget and low_index.recall < high_index.recall


def test_saved_index_loads_only_if_intact_and_same_faiss_version(
    sample_vectors, tmp_path, monkeypatch
):
    path, index = (
        tmp_path / "a.index",
        build_tuned_index(l2_normalise(sample_vectors[:3000]), True, 0.95),
    )
    assert AnnIndex.load(path) is None
    index.save(path)
    saved_bytes = path.read_bytes()
    result_rows = AnnIndex.load(path).find_candidates(sample_vectors[-1], 10)
    assert result_rows.tolist() == index.find_candidates(sample_vectors[-1], 10).tolist()
    for corrupt_bytes in (saved_bytes[:-9], saved_bytes[:-9] + b"123456789"):
        path.write_bytes(corrupt_bytes)
        assert AnnIndex.load(path) is None
    path.write_bytes(saved_bytes)
    monkeypatch.setattr(faiss, "__version__", "9.0")
    assert AnnIndex.load(path) is None


def test_low_dimensional_index_handles_queries_in_low_variance_components():
    rng = np.random.default_rng(0)
    vectors = np.float32(rng.standard_normal((20_000, 40)) * np.repeat([1, 0.2], [30, 10]))
    index = build_tuned_index(vectors, False, 0.95)
    queries = 3 * rng.standard_normal((20, 40), "f4")
    expected_rows = faiss.knn(queries, vectors, 10)[1]
    result_rows = [index.find_candidates(query, 10) for query in queries]
    assert np.mean([*map(np.isin, expected_rows, result_rows, strict=True)]) > 0.95
