"""Score each genome once, and cache its fitness on disk so that an experiment can resume."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.runtime.atomic import write_atomically
from catalog.runtime.errors import UserError
from catalog.runtime.resources import map_threaded
from studies.evolution.genetic_algorithm import LOCUS_COUNT, Population
from studies.evolution.landscapes import Landscape
from studies.stimuli.model_protocol import (
    ModelProtocol,
    get_collection_codes,
    get_decode_batch_size,
)

LOOKUP_TABLE_SIZE = 10_000
SAVE_INTERVAL_SECONDS = 10.0
GPU_BATCH_FACTOR = 4
GenomeScorer = Callable[[np.ndarray], np.ndarray]
"""Maps (n, loci) genomes to their (n, landscapes) fitness."""


def create_exact_scorer(model: ModelProtocol, landscapes: Sequence[Landscape]) -> GenomeScorer:
    """Return a scorer that decodes each genome once and evaluates all `landscapes` on the image.

    A GPU decodes faster than one core can evaluate, so on a GPU the batches run in threads.
    """
    on_gpu = model.device == "cuda"
    batch_size = get_decode_batch_size(model) * (GPU_BATCH_FACTOR if on_gpu else 1)

    def score_batch(genomes: np.ndarray) -> np.ndarray:
        codes = genomes.reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL)
        images = model.decode(codes, alpha=True)
        return np.stack([landscape(images, codes) for landscape in landscapes], 1, dtype=np.float32)

    def score_genomes(genomes: np.ndarray) -> np.ndarray:
        batches = np.split(genomes, range(batch_size, len(genomes), batch_size))
        scores = map_threaded(score_batch, batches) if on_gpu else map(score_batch, batches)
        return np.concatenate(list(scores))

    return score_genomes


def create_lookup_scorer(
    model: ModelProtocol, landscapes: Sequence[Landscape], seed: int
) -> GenomeScorer:
    """Return the published scorer, which uses the fitness of the nearest reference genome.

    The LOOKUP_TABLE_SIZE references are the collection's specimens and samples from the prior.
    """
    rng, codes = np.random.default_rng(seed), get_collection_codes(model)
    specimen_rows = rng.permutation(len(codes))[: LOOKUP_TABLE_SIZE // 2]
    specimens = codes[specimen_rows].reshape(-1, LOCUS_COUNT)
    prior = rng.standard_normal((LOOKUP_TABLE_SIZE - len(specimens), LOCUS_COUNT), np.float32)
    references = np.concatenate([specimens, prior])
    exact_scorer = create_exact_scorer(model, landscapes)
    table = np.full((LOOKUP_TABLE_SIZE, len(landscapes)), np.nan, np.float32)

    def score_genomes(genomes: np.ndarray) -> np.ndarray:
        nearest = pairwise_distances_argmin(genomes, references)
        return _get_or_score(table, nearest, references, exact_scorer)

    return score_genomes


def _get_or_score(
    table: np.ndarray, rows: np.ndarray, genomes: np.ndarray, scorer: GenomeScorer
) -> np.ndarray:
    """Return `table[rows]`, first scoring the `genomes` of any of those rows that are NaN."""
    if len(missing := np.unique(rows[np.isnan(table[rows]).any(1)])):
        table[missing] = scorer(genomes[missing])
    return table[rows]


class FitnessCache:
    """The fitness of each genome of a population, NaN until it is first scored.

    Nothing else needs saving: the same seed and fitness values quickly regenerate the same genomes.
    """

    def __init__(
        self, population: Population, scorer: GenomeScorer, landscape_count: int, path: Path
    ) -> None:
        self._population, self._scorer, self._path = population, scorer, path
        try:
            cached = np.load(path) if path.exists() else np.zeros((0, landscape_count), np.float32)
        except (ValueError, EOFError):
            raise UserError(f"{path} is damaged. Delete it, and repeat the command.") from None
        missing_count = max(0, len(population.genomes) - len(cached))
        self.fitness = np.pad(cached, ((0, missing_count), (0, 0)), constant_values=np.nan)
        self._last_save_time = time.monotonic()

    def score_current_generation(self) -> np.ndarray:
        """Return the (individuals, landscapes) fitness, saving the cache periodically."""
        if time.monotonic() > self._last_save_time + SAVE_INTERVAL_SECONDS:
            self.save_cache()
        rows = self._population.current_genome_indices
        return _get_or_score(self.fitness, rows, self._population.genomes, self._scorer)

    def save_cache(self) -> None:
        with write_atomically(self._path) as temporary_path:
            np.save(temporary_path, self.fitness)
        self._last_save_time = time.monotonic()
