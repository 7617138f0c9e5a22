"""Run a population through its generations, and record its fitness and allele statistics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from studies.evolution.fitness_cache import FitnessCache
from studies.evolution.genetic_algorithm import LOCUS_COUNT, Population
from studies.evolution.settings import EvolutionSettings

DRIFT_INTERVAL_COUNT, SNAPSHOT_INTERVAL_COUNT = 20, 100
FITNESS_STATISTICS = ("mean", "sd", "best")
ALLELE_STATISTICS = ("mean", "sd", "zero_share", "allele", "share")
FIXATION_FREQUENCY = 0.9


@dataclass(frozen=True)
class PopulationHistory:
    """The statistics of one replicate that the figures and tables show."""

    selection: str
    """The landscape's name, or `drift`."""
    replicate: int
    scored_generations: list[int]
    """The generations whose fitness was measured."""
    fitness_statistics: np.ndarray
    """(scored generations, FITNESS_STATISTICS, landscapes)"""
    snapshot_generations: list[int]
    allele_statistics: np.ndarray
    """(snapshot generations, ALLELE_STATISTICS, loci)"""

    def get_allele_statistic(self, name: str) -> np.ndarray:
        """Return the (snapshot generations, loci) values of `name`, one of ALLELE_STATISTICS."""
        return self.allele_statistics[:, ALLELE_STATISTICS.index(name)]

    def find_fixation_generations(self) -> list[int | None]:
        """Return each locus's first snapshot generation at FIXATION_FREQUENCY, or None."""
        is_fixed = self.get_allele_statistic("share").T >= FIXATION_FREQUENCY
        return [self.snapshot_generations[row.argmax()] if row.any() else None for row in is_fixed]


def run_generations(
    population: Population,
    fitness_cache: FitnessCache,
    settings: EvolutionSettings,
    has_selection: bool,
    on_generation: Callable[[int], None],
) -> tuple[list[int], np.ndarray]:
    """Breed to the last generation, and return the scored generations and fitness statistics.

    Selection uses the first landscape of `fitness_cache`. Drift needs no fitness, so it is scored
    at only DRIFT_INTERVAL_COUNT intervals.
    """
    interval_count = settings.generations if has_selection else DRIFT_INTERVAL_COUNT
    scored_generations = settings.get_spaced_generations(interval_count)
    statistics: list[list[np.ndarray]] = []
    neutral_fitness = np.ones(settings.population)
    try:
        for generation in range(settings.generations + 1):
            if generation == scored_generations[len(statistics)]:
                fitness = fitness_cache.score_current_generation().astype(np.float64)
                statistics.append([fitness.mean(0), fitness.std(0), fitness.max(0)])
            on_generation(generation)
            if generation < settings.generations:
                population.advance_generation(fitness[:, 0] if has_selection else neutral_fitness)
    finally:
        fitness_cache.save_cache()
    return scored_generations, np.array(statistics, np.float32)


def compute_allele_statistics(genomes: np.ndarray) -> np.ndarray:
    """Return the (ALLELE_STATISTICS, loci) statistics of (n, loci) `genomes`.

    `allele` is the commonest non-zero value and `share` is its frequency. Zero is excluded because
    recurrent mutation makes it common without any selection.
    """
    commonest = np.zeros((2, LOCUS_COUNT))
    for locus, column in enumerate(genomes.T):
        values, counts = np.unique(column[column != 0], return_counts=True)
        if len(values):
            commonest[:, locus] = values[counts.argmax()], counts.max() / len(column)
    summaries = [genomes.mean(0), genomes.std(0), (genomes == 0).mean(0)]
    return np.array([*summaries, *commonest], np.float32)
