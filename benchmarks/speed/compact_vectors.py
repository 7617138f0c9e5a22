"""Compare search on COCO's compact vectors with search on the full representations.

    python -m benchmarks.speed.compact_vectors data/coco

Both are exact FAISS searches of the training images, one test image at a time. Times are
single-thread CPU time. The critics are trained briefly, since only their shape affects the result.
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import coco
from benchmarks.harness.results import write_results
from benchmarks.harness.templates import fit_coco_templates
from index.spaces import VectorSpace
from index.templates import l2_normalise
from trainers.wdvec.settings import TemplateSettings

QUERY_COUNT, K, PAPER_ENVIRONMENT_COUNT = 100, 10, 300


def time_search(vectors: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each query's neighbour rows and cosines, and the mean milliseconds per query."""
    space, mask = VectorSpace(vectors, uses_cosine=True), np.ones(len(vectors), bool)
    space.find_nearest(queries[0], K, mask)
    started = time.process_time()
    rows = np.stack([space.find_nearest(query, K, mask) for query in queries])
    milliseconds = (time.process_time() - started) / len(queries) * 1000
    cosines = np.stack(list(map(space.compute_similarities, queries, rows, strict=True)))
    return rows, cosines, milliseconds


def main() -> None:
    arguments, rows = coco.create_parser(__doc__).parse_args(), []
    train, test = coco.load_split_features(arguments.data, arguments.cache, coco.DINO, "int8")
    for environments in (PAPER_ENVIRONMENT_COUNT, TemplateSettings().environments):
        templates = fit_coco_templates(
            train, settings=TemplateSettings(environments=environments, folds=2, iterations=2)
        )
        feature_sets = (train.features, test.features[:QUERY_COUNT])
        full = [
            l2_normalise(templates.critics.representations(s).reshape(len(s), -1))
            for s in feature_sets
        ]
        compact = [templates.compute_vectors(features) for features in feature_sets]
        with threadpool_limits(1):
            expected, cosines, full_ms = time_search(*full)
            actual, compact_cosines, compact_ms = time_search(*compact)
        rows.append(
            {
                "environments": environments,
                "whole_numbers": full[0].shape[1],
                "compact_numbers": compact[0].shape[1],
                "whole_ms": full_ms,
                "compact_ms": compact_ms,
                "speed_up": full_ms / compact_ms,
                "same_neighbours": np.mean(list(map(np.isin, expected, actual, strict=True))),
                "largest_cosine_difference": f"{np.abs(cosines - compact_cosines).max():.0e}",
            }
        )
    write_results("compact", rows)


if __name__ == "__main__":
    main()
