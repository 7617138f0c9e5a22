"""Time the approximate indexes against exact search at 100,000 and 1,000,000 items.

    python -m benchmarks.speed.ann_search data/coco edits|others

Each item mixes the DINOv2 features of three training images about their mean, with random positive
weights whose squares sum to 1. This preserves the covariance and creates few near-duplicates. All
labels are predicted. The queries are test images with a random label swap.

`edits` tunes the default method's scan budget factor, which `EDIT_BUDGET_FACTOR` should equal, on
half of the queries and scores it on the other half. `others` scores the paper's methods. Both also
time a query with no swap. Times are single-thread CPU time per query, from vectors to hits.
"""

import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.harness import coco
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_templates
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from index import options
from index.ann import DEFAULT_RECALL, AnnIndex
from index.edit_search import COSINE_WEIGHT, EditRanker
from index.gallery import EDIT_BUDGET_FACTOR, PROFILE_SPACE, Gallery, SearchResult
from index.options import ResolvedQuery
from index.sim_comp import CompRanker, ItemRepresentations
from index.templates import Templates, calibrate_probabilities, l2_normalise
from index.vectors import FEATURE_SPACE, ItemArrays, compute_feature_arrays

K, MIX_COUNT, BLOCK_ROWS = 10, 3, 4000
ITEM_COUNTS, BUDGET_FACTORS = (100_000, 1_000_000), (1, 2, 3, 4, 5, 7, 10, 14, 20)
TUNING_EDITS, SCORED_EDITS, QUERY_COUNT, COMP_QUERY_COUNT = 100, 100, 50, 20
PAPER_METHOD_QUERY_COUNTS = {
    options.NN: QUERY_COUNT,
    options.SIM: QUERY_COUNT,
    options.COMP_SLIGHT: COMP_QUERY_COUNT,
    options.COMP_HEAVY: COMP_QUERY_COUNT,
}

Query = tuple[ItemArrays, ResolvedQuery]
Swap = tuple[ItemArrays, int, int]
"""The query image's arrays, the index of the old label and the index of the new label."""


def write_mixed_arrays(
    features: np.ndarray,
    templates: Templates,
    columns: tuple[LabelColumn, ...],
    count: int,
    output_directory: Path,
) -> None:
    """Write the arrays of `count` random mixtures of `features` as .npy files.

    D(s) is affine in the features, so mixing the representations D(s) is equivalent and faster.
    """
    features = np.vstack([features, features.mean(0)])
    critics, rng = templates.critics, np.random.default_rng(0)
    compact = critics.project_features(features) @ templates.root
    representations = critics.representations(features).reshape(len(features), -1)
    lengths = np.maximum(np.linalg.norm(critics.templates, axis=1), 1e-12)
    files = {
        name: np.lib.format.open_memmap(
            output_directory / f"{name}.npy", "w+", np.float32, (count, len(array.T))
        )
        for name, array in compute_feature_arrays(features[:1], templates, columns).items()
        if name != FEATURE_SPACE
    }
    for start in range(0, count, 200):
        weights = l2_normalise(np.abs(rng.standard_normal((200, MIX_COUNT), np.float32)))
        weights = np.column_stack([weights, 1 - weights.sum(1)])
        indices = rng.integers(len(features) - 1, size=weights.shape)
        indices[:, -1] = len(features) - 1
        bounds = np.arange(0, weights.size + 1, MIX_COUNT + 1)
        mixing_matrix = sparse.csr_array(
            (weights.ravel(), indices.ravel(), bounds), (200, len(features))
        )
        rows = (mixing_matrix @ representations).reshape(200, *critics.templates.shape)
        projections = np.vecdot(rows, critics.templates) / lengths
        cosines = projections / np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-12)
        evidence = np.stack([cosines, projections / lengths], -1)
        probabilities = calibrate_probabilities(evidence, templates.calibration, columns)
        mixed_arrays = {
            "templates": l2_normalise(mixing_matrix @ compact),
            "probabilities": probabilities,
            "cosines": cosines,
        }
        if not start:
            expected = compute_feature_arrays(mixing_matrix @ features, templates, columns)
            for name, values in mixed_arrays.items():
                np.testing.assert_allclose(values, expected[name], atol=2e-3)
        for name, values in mixed_arrays.items():
            files[name][start : start + 200] = values


def measure_index_build(gallery: Gallery, space: str) -> tuple[AnnIndex, dict]:
    """Return the index of `space` and its build costs. Peak memory excludes mapped vectors."""
    process, done, memory_samples = psutil.Process(), threading.Event(), []

    def sample_memory() -> None:
        while not memory_samples or not done.wait(0.05):
            memory_samples.append((memory := process.memory_info()).rss - memory.shared)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    started = time.thread_time()
    index = gallery.build_index(space, DEFAULT_RECALL)
    seconds = time.thread_time() - started
    done.set()
    sampler.join()
    return index, {
        "build_seconds": seconds,
        "build_MB": round((max(memory_samples) - memory_samples[0]) / 1e6),
        "index_MB": round(index.ivf_index.serialise_index().nbytes / 1e6),
        "components": index.projection.shape[1],
        "codes_scanned": index.scan_budget,
    }


def compute_comp_scores(
    items: ItemRepresentations, targets: list[np.ndarray], rows: slice
) -> np.ndarray:
    """Return (rows, targets) `CompRanker.score_rows`, computing each item's directions once."""
    weights = items.compute_relevance_weights(rows)
    scores = np.zeros((BLOCK_ROWS, len(targets)), np.float32)
    for label, target in enumerate(np.stack(targets, -1)):
        relevant = np.flatnonzero(weights[:, label])
        cosines = items.compute_class_directions(label, items.vectors[rows][relevant]) @ target
        scores[relevant] += weights[relevant, label, None] * cosines
    return np.where(weights.any(1, keepdims=True), scores, -1)


def compute_edit_scores(edits: list[EditRanker], rows: slice) -> np.ndarray:
    """Return (rows, edits) `EditRanker.score_rows`, reading each item's vector once."""
    profiles = edits[0].profiles
    probabilities, vectors = profiles.compute_label_scores(rows), profiles.template_vectors[rows]
    scores = COSINE_WEIGHT * (vectors @ np.stack([edit.query.vector for edit in edits], 1))
    for column, edit in zip(scores.T, edits, strict=True):
        column += edit.query.compute_similarity(probabilities, np.zeros_like(vectors[:1]))
        column -= edit.query.weight * (1 - edit.constraints.compute_match_probability(rows))
    return scores


def compute_kth_best_scores(gallery: Gallery, rankers: list, count: int) -> np.ndarray:
    """Return each ranker's Kth best score over all items. `rankers` must be of one type."""
    best = np.zeros((0, len(rankers)))
    for start in range(0, count, BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        if isinstance(rankers[0], CompRanker):
            block = compute_comp_scores(
                gallery.representations, [ranker.target for ranker in rankers], rows
            )
        elif isinstance(rankers[0], EditRanker):
            block = compute_edit_scores(rankers, rows)
        else:
            block = np.stack([ranker.score_rows(rows) for ranker in rankers], 1)
        if not start:
            np.testing.assert_allclose(
                block[:, 0], rankers[0].score_rows(np.arange(BLOCK_ROWS)), atol=1e-4
            )
        best = np.partition(np.vstack([best, block]), -K, 0)[-K:]
    return best.min(0)


def build_plain_queries(swaps: list[Swap]) -> list[Query]:
    return [(arrays, ResolvedQuery("templates", {})) for arrays, _, _ in swaps]


def build_edit_queries(swaps: list[Swap], method: str = options.DEFAULT_METHOD) -> list[Query]:
    return [
        (arrays, ResolvedQuery("templates", {old: False, new: True}, (old, new), method))
        for arrays, old, new in swaps
    ]


def time_queries(gallery: Gallery, queries: list[Query]) -> tuple[list[SearchResult], float]:
    """Return the search results and the mean CPU milliseconds per query."""
    mask, started = np.ones(len(gallery.arrays["templates"]), bool), time.process_time()
    results = [gallery.search(arrays, K, mask, request) for arrays, request in queries]
    return results, (time.process_time() - started) / len(queries) * 1000


class ExactResults:
    """Brute-force score thresholds for measuring the recall of `queries`."""

    def __init__(self, gallery: Gallery, queries: list[Query]) -> None:
        self.rankers = [
            gallery.build_ranker(
                arrays, request, gallery.build_constraints(request.requested_labels)
            )
            for arrays, request in queries
        ]
        self.thresholds = (
            compute_kth_best_scores(gallery, self.rankers, len(gallery.arrays["templates"])) - 1e-6
        )

    def compute_recall(self, results: list[SearchResult]) -> dict:
        recalls = [
            (ranker.score_rows(hits.rows) >= threshold).sum() / K
            for ranker, hits, threshold in zip(self.rankers, results, self.thresholds, strict=True)
        ]
        error = np.std(recalls) / len(recalls) ** 0.5
        return {"recall_at_10": np.mean(recalls), "recall_error": error, "queries": len(recalls)}


class IndexedGallery:
    """A gallery of the first `count` mixed items, with both approximate indexes."""

    def __init__(
        self, directory: Path, count: int, templates: Templates, columns: tuple[LabelColumn, ...]
    ) -> None:
        arrays = {path.stem: np.asarray(np.load(path, "r"))[:count] for path in directory.iterdir()}
        no_labels = sparse.csr_array(arrays["probabilities"].shape, dtype=bool)
        labels = LabelMatrix(columns, no_labels, np.zeros((count, len(columns)), bool))
        self.indexes: dict[str, AnnIndex] = {}
        self.count, self.build_costs = count, {}
        self.gallery = Gallery(arrays, labels, templates, self.indexes.get)
        for space in ("templates", PROFILE_SPACE):
            self.indexes[space], self.build_costs[space] = measure_index_build(self.gallery, space)
        self._base_scan_budget = self.indexes[PROFILE_SPACE].scan_budget // EDIT_BUDGET_FACTOR

    def set_budget_factor(self, factor: int) -> None:
        scan_budget = factor * self._base_scan_budget
        self.indexes[PROFILE_SPACE] = replace(self.indexes[PROFILE_SPACE], scan_budget=scan_budget)
        self.build_costs[PROFILE_SPACE] |= {"effort": factor, "codes_scanned": scan_budget}
        self.gallery.get_space.cache_clear()


def tune_budget_factor(collections: list[IndexedGallery], swaps: list[Swap]) -> list[dict]:
    """Set the smallest factor whose recall is one standard error above the target at all sizes."""
    queries, rows = build_edit_queries(swaps), []
    references = [ExactResults(indexed.gallery, queries) for indexed in collections]
    for factor in BUDGET_FACTORS:
        factor_rows = []
        for indexed, reference in zip(collections, references, strict=True):
            indexed.set_budget_factor(factor)
            results, ms = time_queries(indexed.gallery, queries)
            factor_rows.append(
                {"effort": factor, "items": indexed.count}
                | reference.compute_recall(results)
                | {"ms": ms}
            )
        rows += factor_rows
        if all(row["recall_at_10"] - row["recall_error"] >= DEFAULT_RECALL for row in factor_rows):
            break
    return rows


def time_exact_search(gallery: Gallery, queries: list[Query]) -> float:
    exact = Gallery(gallery.arrays, gallery.labels)
    time_queries(exact, queries[:1])
    return time_queries(exact, queries[:20])[1]


def measure_methods(
    indexed: IndexedGallery, swaps: list[Swap], methods: dict[str, int]
) -> list[dict]:
    """Return timing and recall rows. `methods` maps each method to its query count."""
    gallery, build_costs = indexed.gallery, indexed.build_costs
    contenders = {"plain": (build_plain_queries(swaps[:QUERY_COUNT]), build_costs["templates"])}
    for method, count in methods.items():
        cost = build_costs[PROFILE_SPACE] if method == options.DEFAULT_METHOD else {}
        contenders[f"swap, {method}"] = build_edit_queries(swaps[:count], method), cost
    rows: list[dict] = [
        {"query": "plain, exact", "ms": time_exact_search(gallery, build_plain_queries(swaps))}
    ]
    for name, (queries, cost) in contenders.items():
        first_pass_ms = time_queries(gallery, queries)[1]
        results, ms = time_queries(gallery, queries)
        rows.append({"query": name, "ms": ms, "first_pass_ms": first_pass_ms})
        rows[-1] |= {"times_plain": ms / rows[1]["ms"], "faster_than_exact": rows[0]["ms"] / ms}
        rows[-1] |= ExactResults(gallery, queries).compute_recall(results) | cost
    return [{"items": indexed.count} | row for row in rows]


def sample_swaps(test: coco.CocoSplit, templates: Templates, count: int) -> list[Swap]:
    """Return `count` random label swaps, each for a different test image."""
    labels, rng, swaps = test.items.labels, np.random.default_rng(1), []
    present = labels.present.toarray()
    for row in rng.choice(np.flatnonzero(present.any(1)), count, replace=False):
        old, new = (int(rng.choice(np.flatnonzero(mask))) for mask in (present[row], ~present[row]))
        swaps.append(
            (compute_feature_arrays(test.features[[row]], templates, labels.columns), old, new)
        )
    return swaps


def main() -> None:
    parser = coco.create_parser(__doc__)
    parser.add_argument("part", choices=["edits", "others"])
    arguments = parser.parse_args()
    train, test = coco.load_split_features(arguments.data, arguments.cache, coco.DINO, "int8")
    templates, columns = fit_coco_templates(train), train.items.labels.columns
    swaps = sample_swaps(test, templates, TUNING_EDITS + SCORED_EDITS)
    tuning_swaps, scored_swaps = swaps[:TUNING_EDITS], swaps[TUNING_EDITS:]
    with tempfile.TemporaryDirectory() as temp_directory, threadpool_limits(1):
        write_mixed_arrays(
            train.features, templates, columns, max(ITEM_COUNTS), Path(temp_directory)
        )
        collections = [
            IndexedGallery(Path(temp_directory), count, templates, columns) for count in ITEM_COUNTS
        ]
        if arguments.part == "edits":
            write_results("edit-effort", tune_budget_factor(collections, tuning_swaps))
            name, methods = "million-edits", {options.DEFAULT_METHOD: SCORED_EDITS}
        else:
            name, methods = "million", PAPER_METHOD_QUERY_COUNTS
        write_results(
            name,
            [
                row
                for indexed in collections
                for row in measure_methods(indexed, scored_swaps, methods)
            ],
        )


if __name__ == "__main__":
    main()
