"""Tests of the genetic algorithm, fitness landscapes and complete experiments."""

import csv
import json
from xml.etree import ElementTree

import imageio_ffmpeg
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from catalog.codes import CODE_NAMES
from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import lock_output_directory
from catalog.runtime.progress import NullProgress
from studies.evolution import experiment, fitness_cache, fitness_terms, genetic_algorithm
from studies.evolution.experiment import evolve
from studies.evolution.genetic_algorithm import Population
from studies.evolution.history import PopulationHistory, compute_allele_statistics
from studies.evolution.landscapes import DEFAULT_FITNESS, parse_landscapes
from studies.evolution.settings import EvolutionSettings

SMALL_SETTINGS = {"population": 40, "generations": 4, "drift": 1}
MARKUP_NAME = r"=1+1 <b>x</b> $\frac$"


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def score_first_code(images, codes):
    return np.exp(codes[:, 0, 0])


@pytest.fixture
def figures_disabled(monkeypatch):
    """Skip figure rendering, which dominates the runtime of a small experiment."""
    monkeypatch.setattr(experiment.figures, "save_figure", lambda *_: None)
    monkeypatch.setattr(experiment._Experiment, "_write_replicate_outputs", lambda *_: None)


def test_generation_has_700_survivors_and_300_offspring_with_two_mutations():
    population = Population(np.zeros((1, 40)), EvolutionSettings(start="prior", generations=1), 1)
    population.advance_generation(np.arange(1000) < 10)
    survivors, offspring = np.split(population.current_genome_indices, [700])
    assert (
        (survivors[:500] < 10).all()
        and (survivors[500:] < 10).mean() < 0.05
        and survivors.max() < 1000
    )
    assert offspring.tolist() == list(range(1000, 1300))
    assert np.isin(population.parents[offspring], survivors).all()
    genomes = population.genomes[offspring]
    first, second = population.genomes[population.parents[offspring].T]
    assert ((genomes == 0).sum(1) == 1).all()
    assert (((genomes != first) & (genomes != second)).sum(1) == 2).all()
    assert (genomes == first)[first != second].mean() == pytest.approx(0.5 * 38 / 40, abs=0.02)


@pytest.mark.parametrize(
    ("fitness", "power", "expected_fraction"),
    [((1, 3), 1, 0.75), ((1, 3), 2, 0.9), ((0, 0), 1, 0.5)],
)
def test_survivor_selection_is_proportional_to_fitness(fitness, power, expected_fraction):
    values = np.tile(np.float32(fitness), 20_000)
    survivors = genetic_algorithm.select_survivors(values, 20_000, power, np.random.default_rng(0))
    assert (survivors % 2).mean() == pytest.approx(expected_fraction, abs=0.01)


def test_founders_use_all_specimens_before_repeating():
    sample = np.arange(7.0)[:, None] * np.ones(40)
    founders = genetic_algorithm.sample_founders(sample, 20, np.random.default_rng(0))
    assert sorted(np.bincount(founders[:, 0].astype(int))) == [2, 3, 3, 3, 3, 3, 3]


def test_fixation_uses_most_frequent_nonzero_allele():
    generations = np.zeros((3, 10, 40))
    generations[0, :, 0], generations[1:, :9, 0] = range(10), -2
    alleles = np.array([compute_allele_statistics(genomes) for genomes in generations])
    history = PopulationHistory("a", 1, [], np.zeros(0), [0, 5, 10], alleles)
    assert history.find_fixation_generations()[:2] == [5, None]
    assert alleles[1, :, 0] == pytest.approx([-1.8, 0.6, 0.1, -2, 0.9])


def test_default_fitness_counts_orange_and_black_pixels(model):
    image = np.zeros((1, 1, 10, 4), np.float32)
    image[0, 0, :5] = [
        (1, 0.6, 0, 1),
        (0.91, 0.74, 0.09, 1),
        (0.1, 0.19, 0, 1),
        (1, 0, 0, 1),
        [1] * 4,
    ]
    for include_background, expected in ((False, 3 / 5), (True, 3 / 10)):
        (landscape,) = parse_landscapes(DEFAULT_FITNESS, model, include_background)
        assert landscape(image, np.zeros((1, 4, 10))) == pytest.approx([expected])
    assert landscape(image * 0, np.zeros((1, 4, 10))) == [0]


def test_contrast_is_cielab_distance_to_nearest_background_colour():
    background = np.repeat(np.uint8([[0, 0, 0], [0, 255, 0]]), 50, 0)
    images = np.float32([(0, 0, 0, 1), (0, 1, 0, 1), (0.48, 0.48, 0.48, 1)]).reshape(3, 1, 1, 4)
    contrasts = fitness_terms.compute_background_contrast(
        images, fitness_terms.build_contrast_table(background)
    )
    assert contrasts == pytest.approx([0, 0, 0.516], abs=0.01)  # sRGB's grey 123 has L* = 51.6.


def test_terms_are_summed_and_labels_may_contain_operators(model, paths, tmp_path):
    (tmp_path / "custom-fitness.py").write_text(
        "def half(images, codes): return [0.5] * len(codes)"
    )
    codes = model.encode(paths[:12])
    images = model.decode(codes, alpha=True)
    terms = f"2*label:=plain - .5 * label:<b>spotted</b>+python:{tmp_path}/custom-fitness.py:half"
    sum_landscape, likeness_landscape = parse_landscapes(
        [f"custom={terms}", f"likeness:{paths[3]}"], model
    )
    probabilities = dict(zip(model.labels, model.compute_label_scores(images).T, strict=True))
    expected = 2 * probabilities["=plain"] + 0.5 * (1 - probabilities["<b>spotted</b>"]) + 0.5
    assert sum_landscape.name == "custom"
    np.testing.assert_allclose(sum_landscape(images, codes), expected, atol=1e-5)
    errors = np.square(model.decode(codes) - model.prepare(paths[3])).sum((1, 2, 3))
    assert np.argsort(-likeness_landscape(images, codes)).tolist() == np.argsort(errors).tolist()


@pytest.fixture(scope="module")
def finished_experiment(model, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("evolved")
    fitness = {MARKUP_NAME: DEFAULT_FITNESS.partition("=")[2]}
    settings = {"population": 100, "generations": 12, "replicates": 2, "drift": 3, "selection": 8}
    return output_directory, evolve(model, output_directory, fitness, **settings)[0]


def test_selection_exceeds_every_drift_replicate(finished_experiment):
    output_directory, result = finished_experiment
    assert result.beyond_drift and min(result.last) > max(result.first)
    final_rows = [
        row for row in read_csv_rows(output_directory / "fitness.csv") if row["generation"] == "12"
    ]
    assert [float(row["mean"]) for row in final_rows] == pytest.approx(result.last + result.drift)


def test_tables_contain_every_genome_and_its_fitness(finished_experiment, model):
    output_directory, result = finished_experiment
    filters = [("selection", "=", MARKUP_NAME), ("replicate", "=", 2)]
    genomes, census = (
        pq.read_table(output_directory / f"{name}.parquet", filters=filters)
        for name in ("genomes", "census")
    )
    assert (len(genomes), len(census)) == (100 + 12 * 30, 13 * 100)
    codes = np.stack([genomes[name] for name in CODE_NAMES], 1)
    *colour, alpha = np.moveaxis(model.decode(codes, alpha=True), -1, 0)
    red, green, blue = colour
    orange = (red >= 0.9) & (green >= 0.55) & (green <= 0.75) & (blue <= 0.1)
    target_mask = (orange | (np.max(colour, 0) <= 0.2)) & (alpha >= 0.5)
    fitness = target_mask.sum((1, 2)) / (alpha >= 0.5).sum((1, 2))
    np.testing.assert_allclose(genomes["fitness"], fitness, atol=0.01)
    final_genomes = census["genome"].to_numpy()[-100:]
    assert fitness[final_genomes].mean() == pytest.approx(result.last[1], abs=1e-3)
    final_rows = read_csv_rows(result.folder / "last-2.csv")
    assert {int(row["genome"]): int(row["copies"]) for row in final_rows} == dict(
        zip(*np.unique(final_genomes, return_counts=True), strict=True)
    )
    assert imageio_ffmpeg.count_frames_and_secs(result.folder / "film.mp4")[0] == 13


def test_landscape_name_is_escaped_in_outputs(finished_experiment):
    output_directory, result = finished_experiment
    assert result.folder == output_directory / "1-1-1-b-x-b-frac"
    for table in ("fitness", "alleles", "fixation"):
        assert read_csv_rows(output_directory / f"{table}.csv")[0]["selection"] == f"'{MARKUP_NAME}"
    for figure in ("fitness", "alleles", "density"):
        assert (
            MARKUP_NAME in ElementTree.parse(result.folder / f"{figure}.svg").getroot().itertext()
        )
        assert Image.open(result.folder / f"{figure}.png").width > 900


def test_resumed_and_extended_run_matches_uninterrupted_run(model, tmp_path, figures_disabled):
    batch_sizes = []

    def count_and_score(images, codes):
        batch_sizes.append(len(codes))
        return score_first_code(images, codes)

    class InterruptingProgress(NullProgress):
        def update(self, task, done, total):
            if task.startswith("count_and_score") and done == 2:
                raise KeyboardInterrupt

    evolve(model, tmp_path / "uninterrupted", count_and_score, **SMALL_SETTINGS)
    uninterrupted_count, batch_sizes[:] = sum(batch_sizes), []
    with pytest.raises(KeyboardInterrupt):
        evolve(
            model,
            tmp_path / "resumed",
            count_and_score,
            InterruptingProgress(),
            **SMALL_SETTINGS | {"generations": 3},
        )
    assert not list((tmp_path / "resumed").glob("*.parquet"))
    evolve(model, tmp_path / "resumed", count_and_score, **SMALL_SETTINGS)
    assert sum(batch_sizes) == uninterrupted_count + experiment.PROBE_COUNT
    evolve(model, tmp_path / "reseeded", count_and_score, **SMALL_SETTINGS, seed=1)
    tables = [
        pq.read_table(tmp_path / f"{name}/genomes.parquet")
        for name in ("uninterrupted", "resumed", "reseeded")
    ]
    assert tables[0] == tables[1] != tables[2]


def test_result_is_independent_of_other_landscapes(model, tmp_path, figures_disabled):
    (single,) = evolve(model, tmp_path / "one", score_first_code, **SMALL_SETTINGS)
    _, second = evolve(
        model, tmp_path / "two", [DEFAULT_FITNESS, score_first_code], **SMALL_SETTINGS
    )
    assert (single.last, single.drift) == (second.last, second.drift)


def test_lookup_scorer_returns_fitness_of_nearest_entry(model):
    landscapes = parse_landscapes(score_first_code, model)
    sample = np.array(model.collection.arrays["codes"][:20]).reshape(-1, 40)
    fitness = fitness_cache.create_lookup_scorer(model, landscapes, 0)(sample + np.float32(1e-3))
    np.testing.assert_allclose(fitness[:, 0], np.exp(sample[:, 0]), rtol=1e-5)


def test_mismatched_locked_or_foreign_directory_is_not_overwritten(
    model, tmp_path, figures_disabled
):
    output_directory = tmp_path / "out"
    evolve(model, output_directory, {"f": score_first_code}, **SMALL_SETTINGS)
    original_manifest = json.loads((output_directory / "experiment.json").read_text())
    with pytest.raises(UserError, match="differs in seed"):
        evolve(model, output_directory, {"f": score_first_code}, **SMALL_SETTINGS, seed=1)
    with pytest.raises(UserError, match="differs in the values of the fitness function"):
        evolve(
            model,
            output_directory,
            {"f": lambda images, codes: np.ones(len(codes))},
            **SMALL_SETTINGS,
        )
    with (
        lock_output_directory(output_directory, experiment.MARKER_FILE, "evolve"),
        pytest.raises(UserError, match="Another"),
    ):
        evolve(model, output_directory, {"f": score_first_code}, **SMALL_SETTINGS)
    assert json.loads((output_directory / "experiment.json").read_text()) == original_manifest
    with pytest.raises(UserError, match="did not write"):
        evolve(model, tmp_path, **SMALL_SETTINGS)


@pytest.mark.parametrize(
    ("fitness", "settings", "message"),
    [
        ("orange", {}, "Cannot parse the fitness"),
        ("", {}, "Cannot parse the fitness"),
        ("colur:orange", {}, "Did you mean 'colour'"),
        ("colour:255,0,0/255,90,90", {}, "not a range of colours"),
        ("label:redd", {}, "Did you mean 'red'"),
        ("contrast:missing.jpg", {}, "missing.jpg"),
        ("python:missing.py:f", {}, "no file at missing.py"),
        (["colour:black", "colour:black"], {}, "is taken"),
        (lambda images, codes: codes[:, 0, 0], {}, "0 or more"),
        (lambda images, codes: codes[:, 0, 0] * np.nan, {}, "finite"),
        (lambda images, codes: 1.0, {}, "one number per image"),
        (lambda images, codes: 1 / 0, {}, r"ZeroDivisionError in line \d+ of test_evolution"),
        (DEFAULT_FITNESS, {"population": 1}, "population cannot be 1"),
        (DEFAULT_FITNESS, {"generatons": 1}, "Did you mean 'generations'"),
        (DEFAULT_FITNESS, {"population": 100_000, "generations": 1000}, "exceeds the limit"),
    ],
)
def test_invalid_input_raises_before_writing_output(model, tmp_path, fitness, settings, message):
    with pytest.raises(UserError, match=message):
        evolve(model, tmp_path / "out", fitness, **settings)
    assert not (tmp_path / "out").exists()
