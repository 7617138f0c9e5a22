"""Compare selection with drift under the paper's fitness function, and time a generation.

    python -m benchmarks.speed.evolution runs/butterflies

RUN must be a run directory, because the baselines need its settings. Times are single-thread CPU
time. The contenders alternate in scoring the same generations of one population. Every time
includes the fitness function, and Eyespot's also includes reproduction.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import eyespot
from benchmarks.harness.results import write_results
from catalog.codes import CODE_NAMES, CODES_PER_LEVEL, LEVEL_COUNT
from cluster.presets.loader import load_run_config
from serving.model.manifest import LADDER_WEIGHTS_FILE
from serving.model.model import Model
from studies.evolution.experiment import evolve
from studies.evolution.fitness_cache import FitnessCache, create_exact_scorer
from studies.evolution.genetic_algorithm import Population
from studies.evolution.landscapes import DEFAULT_FITNESS, DRIFT, parse_landscapes
from studies.evolution.settings import EvolutionSettings
from studies.stimuli.model_protocol import get_collection_codes
from trainers.images import Canvas, convert_to_rgba
from trainers.ladder.postprocess.export import load_ladder

BASELINE = "eager torch, each individual"


def time_generations(
    run: Path, model: Model, size: int, generation_count: int, temp_directory: Path
) -> list[dict]:
    (landscape,), frame = parse_landscapes(DEFAULT_FITNESS, model), model.require_ladder()
    is_opaque = model.decode(get_collection_codes(model)[:1], alpha=True)[..., 3].min() == 1
    ladder = load_run_config("quick", None, {"ladder.init": str(run)}).ladder
    decoder = load_ladder(
        model.directory / LADDER_WEIGHTS_FILE, ladder, Canvas(*frame, is_opaque)
    ).decoder

    @torch.inference_mode()
    def score_with_torch(genomes: np.ndarray, batch_size: int) -> np.ndarray:
        batches = (
            torch.from_numpy(genomes).reshape(-1, LEVEL_COUNT, CODES_PER_LEVEL).split(batch_size)
        )
        return np.concatenate(
            [landscape(convert_to_rgba(decoder(z)).numpy(), z.numpy()) for z in batches]
        )

    settings = EvolutionSettings(population=size, generations=generation_count)
    population = Population(get_collection_codes(model), settings, 1)
    score = create_exact_scorer(model, [landscape])
    cache = FitnessCache(population, score, 1, temp_directory / "unsaved.npy")
    contenders = {
        BASELINE: lambda genomes: score_with_torch(genomes, 1),
        "eager torch, each individual, batches of 32": lambda genomes: score_with_torch(
            genomes, 32
        ),
        "eyespot without reusing survivors' fitness": lambda genomes: score(genomes)[:, 0],
    }
    for contender in contenders.values():
        contender(population.genomes[:40])
    fitness, seconds, differences = cache.score_current_generation()[:, 0], defaultdict(list), {}
    for _ in range(generation_count):
        started = time.process_time()
        population.advance_generation(fitness)
        fitness = cache.score_current_generation()[:, 0]
        seconds["eyespot"].append(time.process_time() - started)
        for name, contender in contenders.items():
            started = time.process_time()
            scores = contender(population.genomes[population.current_genome_indices])
            seconds[name].append(time.process_time() - started)
            differences[name] = max(differences.get(name, 0), np.abs(scores - fitness).max())
    return [
        {
            "contender": name,
            "seconds_a_generation": np.median(times),
            "times_as_fast": np.median(seconds[BASELINE]) / np.median(times),
            "largest_fitness_difference": f"{differences.get(name, 0):.1e}",
            "population": size,
            "picture": f"{frame.height}x{frame.width}",
            "generations_timed": generation_count,
        }
        for name, times in seconds.items()
    ]


def measure_fitness_gain(
    model: Model, temp_directory: Path, as_published: bool, **settings: int
) -> list[dict]:
    """Return each population's first and last mean fitness, always decoded and never looked up."""
    output_directory, started = temp_directory / str(as_published), time.process_time()
    evolve(model, output_directory, as_published=as_published, **settings)
    seconds = time.process_time() - started
    score, rows = create_exact_scorer(model, parse_landscapes(DEFAULT_FITNESS, model)), []
    census = pq.read_table(output_directory / "census.parquet")
    for key in census.group_by(["selection", "replicate"], False).aggregate([]).to_pylist():
        filters = [(name, "=", value) for name, value in key.items()]
        genomes = pq.read_table(output_directory / "genomes.parquet", filters=filters)
        codes = np.stack([genomes[name] for name in CODE_NAMES], 1)
        members = pq.read_table(output_directory / "census.parquet", filters=filters)[
            "genome"
        ].to_numpy()
        first, last = members.reshape(-1, settings["population"])[[0, -1]]
        selection = "as published, by lookup" if as_published else "decoded exactly"
        rows.append(
            {
                "selection": DRIFT if key["selection"] == DRIFT else selection,
                "replicate": key["replicate"],
                "first_mean": float(score(codes[first]).mean()),
                "last_mean": float(score(codes[last]).mean()),
                "population": settings["population"],
                "generations": settings["generations"],
                "seed": 0,
                "seconds_of_its_command": round(seconds),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--only", choices=["speed", "rise"])
    parser.add_argument("--population", type=int, default=1000)
    parser.add_argument("--generations", type=int, default=500)
    parser.add_argument("--replicates", type=int, default=1)
    parser.add_argument("--drift", type=int, default=5)
    parser.add_argument("--timed", type=int, default=3, help="Number of generations to time.")
    arguments = parser.parse_args()
    model = eyespot.load(arguments.run)
    settings = {name: vars(arguments)[name] for name in ("population", "generations", "replicates")}
    with tempfile.TemporaryDirectory() as directory:
        if arguments.only != "rise":
            rows = time_generations(
                arguments.run, model, arguments.population, arguments.timed, Path(directory)
            )
            write_results("evolution-speed", rows)
        if arguments.only != "speed":
            rows = measure_fitness_gain(
                model, Path(directory), False, drift=arguments.drift, **settings
            )
            write_results(
                "evolution",
                rows + measure_fitness_gain(model, Path(directory), True, drift=0, **settings),
            )


if __name__ == "__main__":
    main()
