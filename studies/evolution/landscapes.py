"""Parse fitness landscapes: weighted sums such as `colour:orange - 2*contrast:leaf.jpg`."""

import hashlib
import re
import runpy
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb

from catalog.images.codec import Photo
from catalog.images.pixels import composite_on_white
from catalog.labels.specimens import group_specimens
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.runtime.paths import expand_user
from studies.evolution import fitness_terms
from studies.statistics.variables import VariableSet
from studies.stimuli.model_protocol import ModelProtocol, get_collection_codes

DEFAULT_FITNESS = "orange and black=colour:orange + colour:black"
DRIFT = "drift"
COLOUR_RANGES = {"orange": "0.9,0.55,0/1,0.75,0.1", "black": "0,0,0/0.2,0.2,0.2"}
TERM_KINDS = ("colour", "color", "contrast", "likeness", "label", "trait", "python")
MIN_COLOUR_FRACTION, MIN_MEASURED_IMAGES = 1e-3, 10
MIN_TRAIT_R2 = 0.3
"""Below this held-out R², selection on the codes says little about the trait."""

FitnessFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps (n, h, w, 4) images and their (n, levels, codes) codes to (n,) values."""
FitnessSpec = (
    str | FitnessFunction | Sequence[str | FitnessFunction] | Mapping[str, str | FitnessFunction]
)

_WEIGHT_PATTERN = r"(?:(\d{1,6}\.?\d*|\.\d+)\s*\*\s*)?"
_TERM_PATTERN = re.compile(rf"\s*([+-]?)\s*{_WEIGHT_PATTERN}(\w+):(.*\S)\s*", re.DOTALL)
# A sign starts a term only before a known kind, so that labels and paths may contain signs.
_TERM_BOUNDARY = re.compile(rf"(?=[+-]\s*(?:[\d.]+\s*\*\s*)?(?:{'|'.join(TERM_KINDS)}):)")


@dataclass(frozen=True)
class Landscape:
    """A fitness function that is a weighted sum of terms."""

    name: str
    description: str
    """The source text, with a checksum of the files and data that it refers to."""
    terms: Sequence[tuple[float, FitnessFunction]]
    requires_mask: bool = False
    """Whether any term needs the body to be segmented from the background."""
    warnings: Sequence[str] = ()

    def __call__(self, images: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return (n,) fitness. A negative weight applies to 1 − term, to keep fitness ≥ 0.

        Raise UserError if a result is negative or not finite.
        """
        fitness = np.zeros(len(codes))
        for weight, term in self.terms:
            values = term(images, codes)
            fitness += abs(weight) * (values if weight >= 0 else 1 - values)
        if not (is_valid := (fitness >= 0) & (fitness < 1e30)).all():
            raise UserError(
                f"The landscape {self.name!r} gave a fitness of {fitness[~is_valid][0]:g}. Parents "
                "are sampled in proportion to fitness, so it must be finite and 0 or more. Apply "
                "exp(), for example."
            )
        return fitness


def parse_landscapes(
    fitness: FitnessSpec, model: ModelProtocol, include_background: bool = False
) -> list[Landscape]:
    """Return the landscapes in `fitness`. Raise UserError if one is invalid or a name repeats.

    With `include_background`, colour terms count the whole image instead of only the body.
    """
    if isinstance(fitness, Mapping):
        named_specs = list(fitness.items())
    else:
        specs = [fitness] if isinstance(fitness, str) or callable(fitness) else fitness
        named_specs = list(map(_split_name, specs))
    names = [name for name, _ in named_specs]
    if not names:
        raise UserError("There is no landscape. Pass at least one, such as 'colour:orange'.")
    for name in names:
        if name == DRIFT or names.count(name) > 1:
            raise UserError(
                f"The landscape name {name!r} is taken. Give each landscape a unique name: "
                "NAME=TERMS."
            )
    return [
        _LandscapeParser(model, include_background).parse_landscape(name, spec)
        for name, spec in named_specs
    ]


def _split_name(fitness: str | FitnessFunction) -> tuple[str, str | FitnessFunction]:
    """Split "NAME=TERMS" into both parts. Unnamed text and functions name themselves."""
    if not isinstance(fitness, str):
        return getattr(fitness, "__name__", "function"), fitness
    name, separator, terms = fitness.partition("=")
    is_named = separator and name.strip() and ":" not in name
    return (name.strip(), terms) if is_named else (fitness.strip(), fitness)


class _LandscapeParser:
    """Parses one landscape. Each kind in TERM_KINDS has a method `_parse_<kind>`."""

    def __init__(self, model: ModelProtocol, include_background: bool) -> None:
        self._model, self._whole_image = model, include_background
        self._checksum = hashlib.sha256()
        self._requires_mask, self._warnings = False, list[str]()

    def parse_landscape(self, name: str, fitness: str | FitnessFunction) -> Landscape:
        if not isinstance(fitness, str):
            return Landscape(name, "a Python function", [(1.0, _wrap_user_function(fitness, name))])
        terms = [self._parse_term(text) for text in _TERM_BOUNDARY.split(fitness.strip()) if text]
        if not terms:
            raise _make_term_error(fitness)
        description = f"{fitness.strip()} #{self._checksum.hexdigest()[:12]}"
        return Landscape(name, description, terms, self._requires_mask, self._warnings)

    def _parse_term(self, text: str) -> tuple[float, FitnessFunction]:
        """Return the signed weight and the function of one term."""
        if not (match := _TERM_PATTERN.fullmatch(text)):
            raise _make_term_error(text)
        sign, weight, kind, value = match.groups()
        if kind not in TERM_KINDS:
            raise make_unknown_name_error("kind of fitness", kind, TERM_KINDS)
        term = getattr(self, f"_parse_{'colour' if kind == 'color' else kind}")(value.strip())
        return float(sign + (weight or "1")), term

    def _parse_colour(self, text: str) -> FitnessFunction:
        """Return the fraction of the body in a palette class or an RGB range, as a term."""
        palette = None if self._whole_image else self._model.palette
        if palette and text in palette.class_names:
            self._warnings.append(f"colour:{text} is that class of the model's palette.")
            self._checksum.update(repr(palette.colours).encode())
            class_index, self._requires_mask = palette.class_names.index(text), True
            compute_fraction: Callable = partial(
                fitness_terms.compute_class_fraction, palette=palette, class_index=class_index
            )
        else:
            class_names = palette.class_names if palette else []
            compute_fraction = self._parse_colour_range(text, class_names)
        if compute_fraction(self._sample_images).max() < MIN_COLOUR_FRACTION:
            suggestion = (
                f"one of the palette's: {format_list(palette.class_names, 16)}"
                if palette
                else ("a custom range, or run `eyespot measure` to learn a palette")
            )
            self._warnings.append(
                f"Warning: colour:{text} matches nothing in these specimens. Use {suggestion}."
            )
        return lambda images, _: compute_fraction(images)

    def _parse_colour_range(
        self, text: str, class_names: list[str]
    ) -> Callable[[np.ndarray], np.ndarray]:
        try:
            first, second = map(_parse_rgb, COLOUR_RANGES.get(text, text).split("/"))
        except ValueError:
            known_names = ", ".join(dict.fromkeys([*class_names, *COLOUR_RANGES]))
            raise UserError(
                f"{text!r} is not a range of colours. Use {known_names}, or two RGB corners: "
                "#c00000/#ff4040, or 0.75,0,0/1,0.25,0.25."
            ) from None
        low, high = np.minimum(first, second), np.maximum(first, second)
        self._requires_mask |= not self._whole_image
        return lambda rgba: fitness_terms.compute_colour_fraction(
            rgba, low, high, self._whole_image
        )

    def _parse_contrast(self, path: str) -> FitnessFunction:
        rgba = self._load_photo(path).decode_rgba(512)
        if not len(background := rgba[rgba[..., 3] >= 128][:, :3]):
            raise UserError(f"{path} is fully transparent. Use a photograph of the background.")
        table, self._requires_mask = fitness_terms.build_contrast_table(background), True
        return lambda images, _: fitness_terms.compute_background_contrast(images, table)

    def _parse_likeness(self, path: str) -> FitnessFunction:
        (target,) = self._model.prepare([self._load_photo(path)])
        variance = float(composite_on_white(self._sample_images).var(0).mean()) + 1e-6
        return lambda images, _: fitness_terms.compute_pixel_similarity(images, target, variance)

    def _parse_label(self, name: str) -> FitnessFunction:
        label_index = self._model.get_label_index(name)
        return lambda images, _: self._model.compute_label_scores(images)[:, label_index]

    def _parse_trait(self, name: str) -> FitnessFunction:
        variable = VariableSet([self._model.items_with_traits]).find_variable(name)
        collection_codes = get_collection_codes(self._model)
        if (
            variable.classes
            or not variable.has_variation
            or variable.known_mask.sum() < MIN_MEASURED_IMAGES
        ):
            raise UserError(
                f"trait:{name} needs numeric values that vary, for {MIN_MEASURED_IMAGES} images or "
                "more."
            )
        self._checksum.update(variable.values.tobytes())
        rows, groups = variable.known_mask, group_specimens(self._model.collection.items)[0]
        predict_quantile, r2 = fitness_terms.fit_trait_predictor(
            collection_codes[rows], variable.values[rows], groups[rows]
        )
        prefix = "Warning: " * (r2 < MIN_TRAIT_R2)
        self._warnings.append(
            f"{prefix}trait:{name} is predicted from the codes, which explain {r2:.0%} of it."
        )
        return lambda _, codes: predict_quantile(codes)

    def _parse_python(self, text: str) -> FitnessFunction:
        """Run the file in "FILE.py:FUNCTION" and return that function as a term."""
        file, _, name = text.rpartition(":")
        if not file or not (path := expand_user(file)).is_file():
            raise UserError(f"There is no file at {file or text}. Write python:FILE.py:FUNCTION.")
        self._checksum.update(path.read_bytes())
        with _convert_to_user_error(file):
            namespace = runpy.run_path(str(path))
        functions = {key: value for key, value in namespace.items() if callable(value)}
        if name not in functions:
            raise make_unknown_name_error("function", name, functions)
        return _wrap_user_function(functions[name], name)

    def _load_photo(self, path: str) -> Photo:
        """Load the image at `path`, and add its bytes to the landscape's checksum."""
        photo = Photo.from_path(expand_user(path))
        self._checksum.update(photo.data)
        return photo

    @cached_property
    def _sample_images(self) -> np.ndarray:
        """Up to 64 of the collection's specimens, decoded as RGBA."""
        codes = get_collection_codes(self._model)
        rows = np.random.default_rng(0).permutation(len(codes))[:64]
        return self._model.decode(codes[rows], alpha=True)


def _parse_rgb(text: str) -> np.ndarray:
    colour = tuple(map(float, text.split(","))) if "," in text else text.strip()
    return np.array(to_rgb(colour), np.float32)  # type: ignore[arg-type]


def _make_term_error(text: str) -> UserError:
    return UserError(
        f"Cannot parse the fitness {text.strip()!r}. A term is colour:RANGE, contrast:IMAGE, "
        "likeness:IMAGE, label:NAME, trait:NAME or python:FILE.py:FUNCTION. Combine terms as in "
        "'colour:orange - 2*contrast:leaves.jpg'."
    )


def _wrap_user_function(function: FitnessFunction, name: str) -> FitnessFunction:
    """Wrap a user's `function` to copy its inputs, serialise its calls and check its result."""
    lock = threading.Lock()

    def call_function(images: np.ndarray, codes: np.ndarray) -> np.ndarray:
        with lock, _convert_to_user_error(f"The fitness function {name!r}"):
            values = np.asarray(function(images.copy(), codes.copy()), np.float64)
        if values.shape != (len(codes),):
            raise UserError(
                f"The fitness function {name!r} returned shape {values.shape} for {len(codes)} "
                "images. Return one number per image."
            )
        return values

    return call_function


@contextmanager
def _convert_to_user_error(source: str) -> Iterator[None]:
    """Re-raise any exception from the user code `source` as a UserError with its line number."""
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        omit_line = frame.filename == __file__ or isinstance(error, SyntaxError)
        location = "" if omit_line else f" in line {frame.lineno} of {Path(frame.filename).name}"
        raise UserError(
            f"{source} raised {type(error).__name__}{location}: {error}. A fitness function takes "
            "(images, codes) and returns one number per image."
        ) from error
