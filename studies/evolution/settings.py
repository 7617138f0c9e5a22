"""Settings of an evolution experiment."""

from typing import Literal

import numpy as np
from pydantic import Field, ValidationError

from catalog.runtime.errors import UserError, make_unknown_name_error
from catalog.runtime.settings import Settings

MAX_INDIVIDUALS = 10_000_000


class EvolutionSettings(Settings):
    """The settings of `eyespot evolve`."""

    population: int = Field(1000, ge=10, le=100_000)
    """The number of individuals in each generation."""
    generations: int = Field(500, ge=1, le=100_000)
    """The number of generations after the founders, which are generation 0."""
    start: Literal["sample", "prior"] = "sample"
    """The founders' source: the collection's specimens (sample) or a standard normal (prior)."""
    replicates: int = Field(1, ge=1, le=1000)
    """The number of populations under each landscape."""
    drift: int = Field(5, ge=0, le=1000)
    """The number of control populations without selection."""
    selection: float = Field(1.0, gt=0, le=1000)
    """Parents are sampled in proportion to fitness raised to this power."""
    as_published: bool = False
    """Count colours over the whole image, and look up fitness in a table of decoded genomes."""
    seed: int = Field(0, ge=0, lt=2**32)

    def get_spaced_generations(self, interval_count: int) -> list[int]:
        """Return the generations that bound `interval_count` equal intervals, without repeats.

        An even `interval_count` includes the middle generation.
        """
        boundaries = np.arange(interval_count + 1) * self.generations // interval_count
        return np.unique(boundaries).tolist()


def validate_evolution_settings(values: dict[str, object]) -> EvolutionSettings:
    """Return `values` as settings. Raise UserError if one is unknown or out of range."""
    for name in values:
        if name not in EvolutionSettings.model_fields:
            raise make_unknown_name_error("setting", name, EvolutionSettings.model_fields)
    try:
        settings = EvolutionSettings.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"{detail['loc'][0]} cannot be {detail['input']!r}. {detail['msg']}."
        ) from None
    if settings.population * settings.generations > MAX_INDIVIDUALS:
        raise UserError(
            f"population={settings.population:,} for generations={settings.generations:,} exceeds "
            f"the limit of {MAX_INDIVIDUALS:,} individuals in total. Lower one of them."
        )
    return settings
