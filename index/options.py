"""Define the options of a search and validate their combinations."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from catalog.runtime.errors import UserError, format_list

if TYPE_CHECKING:
    from index.concepts import Concept

METHODS = ("default", "nn", "sim", "comp-slight", "comp-heavy")
DEFAULT_METHOD, NN, SIM, COMP_SLIGHT, COMP_HEAVY = METHODS
EUCLIDEAN, COSINE, MINKOWSKI = DISTANCES = ("euclidean", "cosine", "minkowski")
MIN_POWER, DEFAULT_POWER, MAX_POWER = 0.5, 1.0, 16
EDIT_WEIGHT, FILTER_WEIGHT = 0.8, 2.0
"""Weight of matching the labels relative to a similarity of 1: with a swap, and without."""
TEXT_EDIT_WEIGHT = 0.85
"""Replaces `EDIT_WEIGHT` in a swap that involves text or added labels."""
MAX_EDIT_WEIGHT = 1000

RequestedConcepts = dict[str, tuple["Concept", bool]]
"""Maps a text or added label to its concept and True if required, False if excluded."""


class ParsedQuery(NamedTuple):
    """A query's names, resolved to trained label indices and concepts."""

    labels: dict[int, bool]
    concepts: RequestedConcepts
    swap: tuple[int, int] | None
    """(old, new) label indices, if the query has a swap and names only trained labels."""
    has_swap: bool
    warnings: list[str]
    """One message for each name that was interpreted as free text."""


@dataclass(frozen=True)
class ResolvedQuery:
    """The options of one search. Construction raises UserError if they conflict."""

    space: str
    requested_labels: dict[int, bool]
    """Maps a label index to True if the label is required, or False if it is excluded."""
    swap: tuple[int, int] | None = None
    """(old, new) label indices. Both are also in `requested_labels`."""
    method: str = DEFAULT_METHOD
    edit_weight: float | None = None
    distance: str | None = None
    power: float | None = None
    concepts: RequestedConcepts = field(default_factory=dict)
    has_image: bool = True
    """Whether hits are ranked by similarity to a query image."""

    def __post_init__(self) -> None:
        self._check_image()
        self._check_method()
        self._check_distance()

    @property
    def uses_cosine(self) -> bool:
        return self.distance == COSINE or self.space in ("templates", "features")

    @property
    def label_weight(self) -> float:
        default = EDIT_WEIGHT if self.swap else FILTER_WEIGHT
        return default if self.edit_weight is None else self.edit_weight

    @property
    def minkowski_order(self) -> float:
        """The order of the Minkowski distance. It is unused if `uses_cosine`."""
        return self.power or (DEFAULT_POWER if self.distance == MINKOWSKI else 2)

    def _check_image(self) -> None:
        if self.has_image:
            return
        if not (self.requested_labels or self.concepts):
            raise UserError("The query is empty. Give an image, a text or a label to search for.")
        has_image_options = (self.edit_weight, self.distance, self.power) != (None, None, None)
        if (
            has_image_options
            or self.method != DEFAULT_METHOD
            or self.space not in ("templates", "features")
        ):
            raise UserError(
                "The options space, method, distance, power and edit weight need a query image. "
                "Give an image, or omit them."
            )

    def _check_method(self) -> None:
        if self.method != DEFAULT_METHOD and self.concepts:
            raise UserError(
                f"The method {self.method} accepts only trained labels, got "
                f"{next(iter(self.concepts))!r}. Omit the method."
            )
        if self.method != DEFAULT_METHOD and self.space != "templates":
            raise UserError(f"The method {self.method} compares only templates. Omit the space.")
        if self.method in (COMP_SLIGHT, COMP_HEAVY) and not self.swap:
            raise UserError(f"The method {self.method} needs a swap (old label, new label).")
        if self.edit_weight is None:
            return
        if self.method != DEFAULT_METHOD or not (self.requested_labels or self.concepts):
            raise UserError("The edit weight needs the default method and labels or text. Omit it.")
        if not 0 <= self.edit_weight <= MAX_EDIT_WEIGHT:
            raise UserError(f"Edit weight must be 0 to {MAX_EDIT_WEIGHT}, got {self.edit_weight}.")

    def _check_distance(self) -> None:
        if self.uses_cosine and self.distance not in (None, COSINE):
            raise UserError(
                f"The space {self.space} supports only cosine distance. For the {self.distance} "
                "distance, search the ladder or one of its levels."
            )
        if self.power is None:
            return
        if self.distance != MINKOWSKI:
            raise UserError("The power needs the minkowski distance. Select it, or omit the power.")
        if not MIN_POWER <= self.power <= MAX_POWER:
            raise UserError(f"The power must be {MIN_POWER} to {MAX_POWER}, got {self.power}.")


def parse_choice(option_name: str, value: str, choices: tuple[str, ...]) -> str:
    """Return the entry of `choices` that `value` names, or raise UserError.

    Matching ignores case and accepts `_` or a space for `-`.
    """
    choice = str(value).lower().replace("_", "-").replace(" ", "-")
    if choice not in choices:
        raise UserError(f"Unknown {option_name} {value!r}. Choose from {format_list(choices)}.")
    return choice
