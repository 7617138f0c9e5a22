"""Render a population as a contact sheet of its fittest individuals and as a video."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from catalog.images.codec import encode_image
from catalog.images.contact_sheet import render_contact_sheet
from catalog.images.pixels import float_to_uint8
from catalog.runtime.atomic import write_bytes
from studies.evolution.genetic_algorithm import Population
from studies.stimuli.model_protocol import ModelProtocol
from studies.stimuli.video import write_video

FITTEST_COUNT, INDIVIDUALS_PER_FRAME, FPS = 12, 18, 8


def write_fittest_sheet(
    path: Path, model: ModelProtocol, population: Population, fitness: np.ndarray
) -> None:
    """Write the fittest of the first and last generations (DHRL Fig. 5b), by (genomes,) fitness."""
    entries: list[tuple[int, int]] = []
    for generation in (0, population.generation):
        distinct = np.unique(population.genome_indices[generation])
        best = distinct[np.argsort(-fitness[distinct], kind="stable")[:FITTEST_COUNT]]
        entries += [(generation, genome) for genome in best]
    images = model.decode(population.genomes[[genome for _, genome in entries]], alpha=True)
    captions = [
        f"generation {generation}\nfitness {fitness[genome]:.3g}" for generation, genome in entries
    ]
    title = f"The fittest of the first and of the last generation\n{model.recolouring_notice}"
    sheet = render_contact_sheet(list(float_to_uint8(images)), captions, title)
    write_bytes(path, encode_image(sheet))


def write_population_video(
    path: Path,
    model: ModelProtocol,
    population: Population,
    fitness: np.ndarray,
    snapshot_generations: Sequence[int],
) -> None:
    """Write one frame per snapshot generation, with individuals evenly spaced by fitness rank."""

    def render_frame(generation: int) -> np.ndarray:
        members = population.genome_indices[generation]
        ranks = np.linspace(0, len(members) - 1, INDIVIDUALS_PER_FRAME).round().astype(int)
        selected = members[np.argsort(-fitness[members], kind="stable")[ranks]]
        images = float_to_uint8(model.decode(population.genomes[selected], alpha=True))
        title = (
            f"Generation {generation}, mean fitness {fitness[members].mean():.3g}: "
            f"from the fittest to the least fit\n{model.recolouring_notice}"
        )
        return render_contact_sheet(list(images), [""] * INDIVIDUALS_PER_FRAME, title)

    write_video(path, map(render_frame, snapshot_generations), FPS)
