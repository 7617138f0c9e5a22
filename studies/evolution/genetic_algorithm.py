"""The genetic algorithm of DHRL §4.4. A genome is 40 codes, and each code's value is an allele."""

import numpy as np

from catalog.codes import CODE_NAMES
from studies.evolution.settings import EvolutionSettings

LOCUS_COUNT = len(CODE_NAMES)
SELECTED_FRACTION, OFFSPRING_FRACTION = 0.5, 0.3
"""Fractions of a generation: survivors by fitness, and offspring. Others survive at random."""


def sample_founders(
    collection_codes: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (count, loci) genomes from `collection_codes`, using each once before any twice."""
    rows = np.resize(rng.permutation(len(collection_codes)), count)
    return collection_codes[rows].reshape(count, LOCUS_COUNT)


def select_survivors(
    fitness: np.ndarray, count: int, selection_exponent: float, rng: np.random.Generator
) -> np.ndarray:
    """Sample (count,) indices of individuals with replacement, given their (n,) `fitness` ≥ 0.

    SELECTED_FRACTION × n are weighted by fitness ** `selection_exponent`. The others are uniform.
    """
    weights = 1 + fitness
    if fitness.any():
        weights = (fitness.astype(np.float64) / fitness.max()) ** selection_exponent
    probabilities = weights / weights.sum(dtype=np.float64)
    selected = rng.choice(len(fitness), round(SELECTED_FRACTION * len(fitness)), p=probabilities)
    return np.concatenate([selected, rng.integers(len(fitness), size=count - len(selected))])


def create_offspring(
    first_parents: np.ndarray, second_parents: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return (n, loci) children by uniform crossover, with one allele resampled and one zeroed."""
    children = np.where(rng.random(first_parents.shape) < 0.5, first_parents, second_parents)
    rows = range(len(first_parents))
    resampled_loci, zeroed_loci = _sample_distinct_pairs(LOCUS_COUNT, len(first_parents), rng).T
    children[rows, resampled_loci] = rng.standard_normal(len(first_parents))
    children[rows, zeroed_loci] = 0
    return children


def _sample_distinct_pairs(upper_bound: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, 2) pairs of different integers below `upper_bound`."""
    first = rng.integers(upper_bound, size=count)
    return np.stack([first, (first + rng.integers(1, upper_bound, size=count)) % upper_bound], 1)


class Population:
    """All genomes of one replicate in order of birth, and the members of each generation.

    The seed and `replicate` determine the founders and the random stream, whatever the landscape.
    """

    def __init__(
        self, collection_codes: np.ndarray, settings: EvolutionSettings, replicate: int
    ) -> None:
        size, self._selection_exponent = settings.population, settings.selection
        self._rng = rng = np.random.default_rng([settings.seed, replicate])
        self._birth_count = round(OFFSPRING_FRACTION * size)
        self.generation = 0
        birth_counts = [size] + [self._birth_count] * settings.generations
        self.birth_generations = np.repeat(np.arange(settings.generations + 1), birth_counts)
        self.genomes = np.zeros((len(self.birth_generations), LOCUS_COUNT), np.float32)
        self.parents = np.full((len(self.birth_generations), 2), -1, np.int32)
        self.genome_indices = np.zeros((settings.generations + 1, size), np.int32)
        """(generations + 1, individuals) indices into `genomes`."""
        self.genome_indices[0] = np.arange(size)
        self.genomes[:size] = (
            sample_founders(collection_codes, size, rng)
            if settings.start == "sample"
            else rng.standard_normal((size, LOCUS_COUNT))
        )

    @property
    def current_genome_indices(self) -> np.ndarray:
        return self.genome_indices[self.generation]

    def advance_generation(self, fitness: np.ndarray) -> None:
        """Breed the next generation, given the (individuals,) `fitness` of the current one."""
        size, rng = len(fitness), self._rng
        rows = select_survivors(fitness, size - self._birth_count, self._selection_exponent, rng)
        survivors = self.current_genome_indices[rows]
        children = size + self.generation * self._birth_count + np.arange(self._birth_count)
        pairs = survivors[_sample_distinct_pairs(len(survivors), self._birth_count, rng)]
        self.parents[children] = pairs
        first, second = self.genomes[pairs.T]
        self.genomes[children] = create_offspring(first, second, rng)
        self.generation += 1
        self.genome_indices[self.generation] = np.concatenate([survivors, children])
