"""Search on the device, compared with the CPU. Without a GPU, a fake index enforces its limits."""

from dataclasses import replace

import numpy as np
import pytest

ITEM_COUNT = 6000
RNG = np.random.default_rng(0)
POINTS = RNG.standard_normal((ITEM_COUNT + 20, 32)) * 0.9 ** np.arange(32)
QUERIES, VECTORS = np.split(
    np.float32(POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)), [20]
)


class FakeGpuIndex:
    """Two CPU shards that reject the search parameters that a GPU index rejects or ignores."""

    def __init__(self, index):
        import faiss

        self.index = index
        if isinstance(index, faiss.IndexIVF):
            self.index = faiss.IndexShards(index.d, True, False)
            for half in range(2):
                (shard := faiss.clone_index(index)).reset()
                index.copy_subset_to(shard, faiss.InvertedLists.SUBSET_TYPE_ID_MOD, 2, half)
                self.index.add_shard(shard)

    def search(self, queries, k, params):
        assert k <= 2048
        assert params is None or (
            0 < params.nprobe <= 2048 and not (params.sel or params.max_codes)
        )
        return self.index.search(queries, k, params=params)


@pytest.fixture
def gpu_outcomes(require_module, device, monkeypatch):
    """Return a list that records, for each GPU search, whether it returned a result."""
    require_module("index.gpu")
    from index import spaces

    if device == "cpu":
        monkeypatch.setattr("index.spaces.diagnose_faiss_gpu", lambda: "")
        monkeypatch.setattr("index.faiss_backend.copy_to_gpus", FakeGpuIndex)
    original_search, outcomes = spaces.search_filtered_on_gpus, []

    def record_search(*arguments):
        rows = original_search(*arguments)
        outcomes.append(rows is not None)
        return rows

    monkeypatch.setattr(spaces, "search_filtered_on_gpus", record_search)
    return outcomes


@pytest.mark.parametrize(("cosine", "power"), [(True, 2), (False, 2), (False, 1), (False, 3)])
@pytest.mark.parametrize(
    ("k", "stride", "on_gpu"), [(10, 1, 1), (10, 30, 1), (90, 60, 0), (3000, 1, 0)]
)
def test_exact_search_matches_cpu(gpu_outcomes, cosine, power, k, stride, on_gpu):
    from index.spaces import VectorSpace

    space, mask = VectorSpace(VECTORS, cosine, power), np.arange(ITEM_COUNT) % stride == 0
    spaces = space, replace(space, device="cuda")
    for query in QUERIES[:5]:
        expected, actual = (variant.find_nearest(query, k, mask) for variant in spaces)
        assert mask[actual].all()
        np.testing.assert_allclose(
            *(space.compute_similarities(query, x) for x in (actual, expected)), 0, 1e-5
        )
    assert gpu_outcomes == [on_gpu] * 5


@pytest.mark.parametrize("cosine", [True, False])
def test_saved_ann_index_meets_recall_with_filters(gpu_outcomes, cosine, tmp_path):
    from index.ann import AnnIndex, build_tuned_index
    from index.spaces import VectorSpace

    build_tuned_index(VECTORS, cosine, 0.95).save(tmp_path / "index")
    space = VectorSpace(VECTORS, cosine, 2, AnnIndex.load(tmp_path / "index"), "cuda")
    for count in (ITEM_COUNT, 3000, 600, 60):
        mask = np.isin(np.arange(ITEM_COUNT), np.argsort(VECTORS[:, 0])[:count])
        expected = np.where(mask, QUERIES @ VECTORS.T, -np.inf).argsort(1)[:, -10:]
        actual = [space.find_nearest(query, 10, mask) for query in QUERIES]
        assert mask[actual].all()
        assert np.mean([*map(np.isin, expected, actual)]) >= 0.95
    assert all(gpu_outcomes[: len(QUERIES)])


@pytest.fixture(scope="module")
def gallery_data(require_module):
    """Return a gallery's arrays, labels and templates. Half of the items have known labels."""
    require_module("index.gpu")
    from scipy import sparse

    from catalog.labels.label_matrix import LabelColumn, LabelMatrix
    from index.templates import Critics, Templates
    from index.vectors import compute_feature_arrays

    rng = np.random.default_rng(0)
    columns = (LabelColumn(name="t", labels=tuple("abcdef"), exclusive=False),)
    affine = rng.standard_normal((6, 5, 33), np.float32)
    critics = Critics(VECTORS[0] * 0, 5 * np.eye(32, dtype="f4"), affine, affine[..., 0])
    calibration, thresholds = np.tile(np.float32([4, 0, -1]), (6, 1)), np.full(6, 0.3)
    templates = Templates(
        critics, rng.random((7, 5)) < 0.5, critics.compute_gram_root(), calibration, thresholds
    )
    arrays = compute_feature_arrays(VECTORS, templates, columns)
    known = np.arange(ITEM_COUNT)[:, None] % 2 == 0
    present = (rng.random((ITEM_COUNT, 6)) < arrays["probabilities"]) & known
    return arrays, LabelMatrix(columns, sparse.csr_array(present), known), templates


@pytest.mark.parametrize("method", ["default", "nn", "sim", "comp-slight", "comp-heavy"])
def test_swap_search_matches_cpu(gpu_outcomes, gallery_data, method):
    from index.gallery import Gallery
    from index.options import ResolvedQuery

    arrays, labels, templates = gallery_data
    unknown = replace(labels, present=labels.present[:0].copy(), known=labels.known & False)
    unknown.present.resize(labels.present.shape)
    request = ResolvedQuery("templates", {0: False, 1: True}, (0, 1), method)
    for variant in (labels, unknown):
        galleries = [
            Gallery(arrays, variant, templates, device=device) for device in ("cpu", "cuda")
        ]
        for row in range(3):
            query, mask = (
                {name: arrays[name][[row]] for name in arrays},
                np.arange(ITEM_COUNT) != row,
            )
            expected, actual = (gallery.search(query, 10, mask, request) for gallery in galleries)
            np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert any(gpu_outcomes)
