"""Write an experiment's tables: summaries as CSV, and every genome as Parquet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from catalog.codes import CODE_NAMES
from catalog.runtime.atomic import write_atomically
from catalog.runtime.csv_writer import write_csv
from studies.evolution.genetic_algorithm import Population
from studies.evolution.history import ALLELE_STATISTICS, FITNESS_STATISTICS, PopulationHistory
from studies.evolution.landscapes import DRIFT

KEY_COLUMNS = ("selection", "replicate")


@contextmanager
def open_genome_writer(
    directory: Path,
) -> Iterator[Callable[[PopulationHistory, Population, np.ndarray], None]]:
    """Yield a function that appends a population to genomes.parquet and census.parquet.

    It takes the population's history, the population, and the (genomes,) fitness.
    """
    writers: dict[str, pq.ParquetWriter] = {}
    with ExitStack() as stack:

        def append_population(
            history: PopulationHistory, population: Population, fitness: np.ndarray
        ) -> None:
            genomes, census = _tabulate_genomes(population, fitness), _tabulate_census(population)
            for name, columns in (("genomes", genomes), ("census", census)):
                row_count = len(columns["genome"])
                keys = {key: pa.repeat(getattr(history, key), row_count) for key in KEY_COLUMNS}
                table = pa.table(keys | columns)
                if name not in writers:
                    temporary = stack.enter_context(write_atomically(directory / f"{name}.parquet"))
                    file = stack.enter_context(temporary.open("wb"))
                    writer = pq.ParquetWriter(file, table.schema, compression="zstd")
                    writers[name] = stack.enter_context(writer)
                writers[name].write_table(table)

        yield append_population


def _tabulate_genomes(
    population: Population, fitness: np.ndarray
) -> dict[str, np.ndarray | pa.Array]:
    first, second = (pa.array(parents, mask=parents < 0) for parents in population.parents.T)
    return {
        "genome": np.arange(len(fitness), dtype=np.int32),
        "born": population.birth_generations.astype(np.int32),
        "first_parent": first,
        "second_parent": second,
        "fitness": pa.array(fitness, mask=np.isnan(fitness)),
        **dict(zip(CODE_NAMES, population.genomes.T, strict=True)),
    }


def _tabulate_census(population: Population) -> dict[str, np.ndarray | pa.Array]:
    generation_count, population_size = population.genome_indices.shape
    return {
        "generation": np.repeat(np.arange(generation_count, dtype=np.int32), population_size),
        "genome": np.sort(population.genome_indices).ravel(),
    }


def write_last_generation(path: Path, population: Population, fitness: np.ndarray) -> None:
    """Write each distinct genome of the current generation as CSV, fittest first."""
    genomes, copies = np.unique(population.current_genome_indices, return_counts=True)
    rows = (
        [genomes[row], copies[row], fitness[genomes[row]], *population.genomes[genomes[row]]]
        for row in np.argsort(-fitness[genomes], kind="stable")
    )
    write_csv(path, ["genome", "copies", "fitness", *CODE_NAMES], rows)


def write_summaries(
    directory: Path, histories: Sequence[PopulationHistory], landscape_names: Sequence[str]
) -> None:
    """Write fitness.csv, alleles.csv and fixation.csv.

    `landscape_names` must follow the last axis of the drift histories' `fitness_statistics`.
    """
    fitness_rows = (
        [history.selection, history.replicate, name, generation, *values[:, index]]
        for history in histories
        for index, name in enumerate(
            landscape_names if history.selection == DRIFT else [history.selection]
        )
        for generation, values in zip(
            history.scored_generations, history.fitness_statistics, strict=True
        )
    )
    header = [*KEY_COLUMNS, "landscape", "generation", *FITNESS_STATISTICS]
    write_csv(directory / "fitness.csv", header, fitness_rows)
    allele_rows = (
        [history.selection, history.replicate, generation, code, *values]
        for history in histories
        for generation, loci in zip(
            history.snapshot_generations, history.allele_statistics, strict=True
        )
        for code, values in zip(CODE_NAMES, loci.T, strict=True)
    )
    header = [*KEY_COLUMNS, "generation", "code", *ALLELE_STATISTICS]
    write_csv(directory / "alleles.csv", header, allele_rows)
    fixation_rows = (
        [history.selection, history.replicate, code, *values, fixed_at]
        for history in histories
        for code, values, fixed_at in zip(
            CODE_NAMES,
            history.allele_statistics[-1].T,
            history.find_fixation_generations(),
            strict=True,
        )
    )
    header = [*KEY_COLUMNS, "code", *ALLELE_STATISTICS, "fixed_at"]
    write_csv(directory / "fixation.csv", header, fixation_rows)
