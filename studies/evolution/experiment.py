"""Run the selection replicates and drift controls of an experiment, in a resumable directory."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from catalog.runtime.atomic import write_text
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import check_output_directory, lock_output_directory
from catalog.runtime.paths import expand_user
from catalog.runtime.progress import NullProgress, Progress
from studies.evolution import figures, snapshots, tables
from studies.evolution.fitness_cache import (
    FitnessCache,
    GenomeScorer,
    create_exact_scorer,
    create_lookup_scorer,
)
from studies.evolution.genetic_algorithm import LOCUS_COUNT, Population
from studies.evolution.history import (
    SNAPSHOT_INTERVAL_COUNT,
    PopulationHistory,
    compute_allele_statistics,
    run_generations,
)
from studies.evolution.landscapes import (
    DEFAULT_FITNESS,
    DRIFT,
    FitnessSpec,
    Landscape,
    parse_landscapes,
)
from studies.evolution.settings import EvolutionSettings, validate_evolution_settings
from studies.stimuli.model_protocol import ModelProtocol, get_collection_codes

MARKER_FILE = ".eyespot-evolution"
EXPERIMENT_FILE = "experiment.json"
FITNESS_CACHE_DIRECTORY = ".fitness"
PROBE_COUNT = 8
EXTENSIBLE_SETTINGS = ("generations", "replicates", "drift")
"""Settings that may change on resume, because they affect no completed generation."""


@dataclass(frozen=True)
class EvolutionResult:
    """The mean fitness of each replicate under one landscape."""

    landscape: str
    folder: Path
    """The directory of this landscape's figures and tables."""
    first: list[float]
    """The mean fitness of each selection replicate in generation 0."""
    last: list[float]
    """The mean fitness of each selection replicate in the last generation."""
    drift: list[float]
    """The mean fitness of each drift replicate in the last generation."""

    @property
    def beyond_drift(self) -> bool | None:
        """Whether every replicate ends above every drift replicate, or None without drift."""
        return min(self.last) > max(self.drift) if self.drift else None


def evolve(
    model: ModelProtocol,
    out: str | Path,
    fitness: FitnessSpec = DEFAULT_FITNESS,
    progress: Progress | None = None,
    **settings: object,
) -> list[EvolutionResult]:
    """Simulate the evolution of the model's specimens, as `eyespot evolve` does.

    Args:
        model: A model with a ladder.
        out: The output directory. An experiment that it already contains is resumed.
        fitness: A fitness landscape, as text such as "colour:orange" or as a function from (n, h,
            w, 4) images and (n, 4, 10) codes to (n,) values. A list, or a dict by name, gives
            several landscapes.
        progress: Receives progress updates and warnings. By default they are discarded.
        **settings: Any of `population`, `generations`, `start`, `replicates`, `drift`, `selection`,
            `as_published` and `seed`, as in the options of `eyespot evolve`.

    Returns:
        One result per landscape, with its name (`landscape`), its directory (`folder`), the mean
        fitness by replicate (`first`, `last`, `drift`) and `beyond_drift`.

    Raises:
        UserError: The model has no ladder, a setting or landscape is invalid, or `out` contains a
            different experiment or unrelated files.
    """
    config, out = validate_evolution_settings(settings), expand_user(out)
    model.require_ladder()
    check_output_directory(out, MARKER_FILE, "evolve")
    landscapes = parse_landscapes(fitness, model, config.as_published)
    record = _build_record(model, landscapes, config)
    progress = progress or NullProgress()
    for warning in dict.fromkeys(
        warning for landscape in landscapes for warning in landscape.warnings
    ):
        progress.log_message(warning)
    is_opaque = model.decode(get_collection_codes(model)[:1], alpha=True)[..., 3].min() == 1
    if is_opaque and any(landscape.requires_mask for landscape in landscapes):
        progress.log_message(
            "These specimens are not segmented, so their background counts as body. To count only "
            "the body, fit with --masks."
        )
    with lock_output_directory(out, MARKER_FILE, "evolve"):
        _check_resumable(out, record)
        _remove_stale_files(out, config.replicates)
        write_text(out / EXPERIMENT_FILE, json.dumps(record, indent=1))
        return _Experiment(model, landscapes, config, out, progress).run_replicates()


def _build_record(
    model: ModelProtocol, landscapes: Sequence[Landscape], settings: EvolutionSettings
) -> dict:
    """Return everything that determines the genomes, for comparison on resume.

    Fitness functions cannot be compared directly, so their values on fixed probes are recorded.
    """
    probes = np.random.default_rng(0).standard_normal((PROBE_COUNT, LOCUS_COUNT), np.float32)
    return settings.model_dump() | {
        "model": model.version,
        "collection": hashlib.sha256(get_collection_codes(model).tobytes()).hexdigest()[:12],
        "numpy": np.__version__,
        "landscapes": [[landscape.name, landscape.description] for landscape in landscapes],
        "probes": create_exact_scorer(model, landscapes)(probes).tolist(),
    }


def _check_resumable(directory: Path, record: dict) -> None:
    """Raise UserError if `directory` has cached fitness from an experiment other than `record`."""
    if not (directory / FITNESS_CACHE_DIRECTORY).exists():
        return
    try:
        previous = json.loads((directory / EXPERIMENT_FILE).read_bytes())
        exact_keys = record.keys() - {*EXTENSIBLE_SETTINGS, "probes"}
        mismatches = sorted(key for key in exact_keys if previous[key] != record[key])
        if not mismatches and not np.allclose(previous["probes"], record["probes"], 1e-3, 1e-6):
            mismatches = ["the values of the fitness function"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{directory / EXPERIMENT_FILE} is missing or damaged. Pass another --out."
        ) from None
    if mismatches:
        raise UserError(
            f"{directory} contains an experiment that differs in {', '.join(mismatches)}. Pass "
            f"another --out, or the settings in its {EXPERIMENT_FILE} to resume it."
        )


def _remove_stale_files(directory: Path, replicate_count: int) -> None:
    """Delete partial files of an interrupted run, and tables beyond `replicate_count`."""
    for path in [*directory.glob(".partial-*-*.parquet"), *directory.glob("[0-9]*/last-*.csv")]:
        match = re.fullmatch(r"last-(\d+)", path.stem)
        if path.suffix == ".parquet" or (match and int(match[1]) > replicate_count):
            path.unlink()


@dataclass(frozen=True)
class _Experiment:
    model: ModelProtocol
    landscapes: Sequence[Landscape]
    settings: EvolutionSettings
    output_directory: Path
    progress: Progress

    def run_replicates(self) -> list[EvolutionResult]:
        """Run every replicate and write the outputs, with one population in memory at a time."""
        controls: list[PopulationHistory] = []
        histories, results = [], []
        with tables.open_genome_writer(self.output_directory) as append_rows:
            scorer = self._create_scorer(self.landscapes)
            for replicate in range(1, self.settings.drift + 1):
                history, population, _ = self._run_replicate(DRIFT, 0, replicate, scorer)
                fitness = np.full(len(population.genomes), np.nan, np.float32)
                append_rows(history, population, fitness)
                controls.append(history)
            for number, landscape in enumerate(self.landscapes, 1):
                name = landscape.name
                words = re.findall("[a-z0-9]+", name.lower())
                directory = self.output_directory / "-".join([str(number), *words])[:40]
                replicates, scorer = [], self._create_scorer([landscape])
                for replicate in range(1, self.settings.replicates + 1):
                    history, population, fitness = self._run_replicate(
                        name, number, replicate, scorer
                    )
                    append_rows(history, population, fitness)
                    self._write_replicate_outputs(directory, history, population, fitness)
                    replicates.append(history)
                results.append(self._compare_to_drift(directory, replicates, controls, number - 1))
                histories += replicates
        names = [landscape.name for landscape in self.landscapes]
        tables.write_summaries(self.output_directory, histories + controls, names)
        return results

    def _create_scorer(self, landscapes: Sequence[Landscape]) -> GenomeScorer:
        if self.settings.as_published:
            return create_lookup_scorer(self.model, landscapes, self.settings.seed)
        return create_exact_scorer(self.model, landscapes)

    def _run_replicate(
        self, name: str, number: int, replicate: int, scorer: GenomeScorer
    ) -> tuple[PopulationHistory, Population, np.ndarray]:
        """Evolve one population, and return its history, itself and each genome's fitness.

        The fitness is that of the first landscape of `scorer`.
        """
        settings = self.settings
        has_selection = name != DRIFT
        task = f"{name}, replicate {replicate}"
        population = Population(get_collection_codes(self.model), settings, replicate)
        path = self.output_directory / FITNESS_CACHE_DIRECTORY / f"{number}-{replicate}.npy"
        if path.exists():
            self.progress.log_message(f"{task}: resuming from the cached fitness.")
        cache = FitnessCache(population, scorer, 1 if has_selection else len(self.landscapes), path)
        scored_at, curves = run_generations(
            population,
            cache,
            settings,
            has_selection,
            lambda generation: self.progress.update(task, generation, settings.generations),
        )
        if has_selection and not curves.any():
            self.progress.log_message(f"{task}: every fitness was 0, so nothing was selected.")
        generations = settings.get_spaced_generations(SNAPSHOT_INTERVAL_COUNT)
        members = population.genome_indices[generations]
        alleles = np.array([compute_allele_statistics(population.genomes[row]) for row in members])
        history = PopulationHistory(name, replicate, scored_at, curves, generations, alleles)
        return history, population, cache.fitness[: len(population.genomes), 0]

    def _write_replicate_outputs(
        self,
        directory: Path,
        history: PopulationHistory,
        population: Population,
        fitness: np.ndarray,
    ) -> None:
        """Write the last generation's table and, for replicate 1, the figures and video."""
        table_path = directory / f"last-{history.replicate}.csv"
        tables.write_last_generation(table_path, population, fitness)
        if history.replicate > 1:
            return
        generations = self.settings.get_spaced_generations(2)
        indices = population.genome_indices[generations]
        coordinates = figures.project_genomes(population.genomes[indices]).astype(np.float32)
        density = figures.plot_density(history.selection, generations, coordinates)
        figures.save_figure(density, directory / "density")
        rows = (
            [generation, genome, *point]
            for generation, genomes, points in zip(generations, indices, coordinates, strict=True)
            for genome, point in zip(genomes, points, strict=True)
        )
        write_csv(directory / "density.csv", ["generation", "genome", "axis_1", "axis_2"], rows)
        snapshots.write_fittest_sheet(directory / "fittest.png", self.model, population, fitness)
        snapshots.write_population_video(
            directory / "film.mp4", self.model, population, fitness, history.snapshot_generations
        )

    def _compare_to_drift(
        self,
        directory: Path,
        histories: list[PopulationHistory],
        controls: list[PopulationHistory],
        index: int,
    ) -> EvolutionResult:
        """Plot one landscape's replicates against drift, and return their mean fitness."""
        name = histories[0].selection
        fitness_figure = figures.plot_fitness(name, histories, controls, index)
        figures.save_figure(fitness_figure, directory / "fitness")
        allele_figure = figures.plot_alleles(name, histories[:1] + controls[:1])
        figures.save_figure(allele_figure, directory / "alleles")
        first, last = (
            [float(history.fitness_statistics[end, 0, 0]) for history in histories]
            for end in (0, -1)
        )
        drift = [float(history.fitness_statistics[-1, 0, index]) for history in controls]
        return EvolutionResult(name, directory, first, last, drift)
