"""Validate a report's options, and cache the data that its sections share."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.metrics import euclidean_distances

from catalog.codes import CODE_NAMES
from catalog.labels.items import OBJECT_COLUMN, TRAIN, VALIDATION
from catalog.labels.text import normalise_text
from catalog.labels.type_inference import check_numeric_text
from catalog.preprocessing.views import LADDER_VIEW
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from catalog.sources.dataset import LabelSettings, read_metadata_columns
from studies.report.blocks import format_count
from studies.report.exclusions import find_unreliable_rows
from studies.report.inputs import ReplicateFit, ReportInputs, ReportLadder
from studies.report.training_history import ReconstructionQuality
from studies.statistics.code_descriptions import CodeDescription, describe_codes
from studies.statistics.comparison.comparison import Comparison
from studies.statistics.comparison.confounds import (
    BACKGROUND_CONDITION_NAMES,
    ConfoundAnalysis,
    analyse_confounding,
    build_overall_colour_condition,
    check_collinearity,
    extract_imaging_conditions,
    read_background_colours,
)
from studies.statistics.comparison.illumination import (
    has_residual_illumination,
    measure_overall_colour,
)
from studies.statistics.permutation_units import shuffle_by_group
from studies.statistics.phylogeny.species import NO_TIP, SpeciesMapping
from studies.statistics.phylogeny.trees import read_tree
from studies.statistics.scales import find_dead_codes
from studies.statistics.stability import MIN_REPLICATE_IMAGES
from studies.statistics.variables import (
    MAX_REPORTED_LABELS,
    MAX_REPORTED_TAGS,
    NO_GROUP,
    Variable,
    VariableSet,
    build_join_keys,
)
from studies.stimuli.paths import find_central_row

MAX_SAMPLE_SIZE, MAX_GRADIENT_STEPS = 20_000, 10_000
EXAMPLE_COUNT, EXAMPLE_CANDIDATE_COUNT, IMAGE_CACHE_SIZE, COMPARISON_IMAGE_SIZE = 4, 32, 800, 96
COLOUR_TILE_SIZE, COLOUR_REFERENCE_COUNT = 32, 100
NON_TRAIT_COLUMNS = (OBJECT_COLUMN, "px_per_mm", "colour_residual", "certainty", "doubtful")


@dataclass(frozen=True)
class ReportOptions:
    """The options of `eyespot report`, which docs/report.md describes."""

    label_settings: LabelSettings = field(default_factory=LabelSettings)
    """An extra label table, whose columns override the collection's, and the group column."""
    tests: Sequence[str] = ()
    covariates: Sequence[str] = ()
    colour_by: Sequence[str] = ()
    factors: Sequence[str] = ()
    specimens: Sequence[str] = ()
    sample_size: int = 1200
    gradient_steps: int = 64
    seed: int = 0
    brief: bool = False
    replicates: Sequence[ReplicateFit] = ()
    traits_path: Path | None = None
    """A trait table to use instead of the traits stored with the model."""
    tree_path: Path | None = None
    tip_column: str = ""


class ReportContext:
    """A report's inputs and resolved options. A row is an index into `inputs.items`."""

    def __init__(self, inputs: ReportInputs, options: ReportOptions) -> None:
        """Resolve `options`. Raise UserError for an invalid one, before any slow computation."""
        self.inputs, self.options = inputs, options
        if not 10 <= options.sample_size <= MAX_SAMPLE_SIZE:
            raise UserError(
                f"--sample must be from 10 to {MAX_SAMPLE_SIZE:,} images, "
                f"got {options.sample_size}."
            )
        if not 1 <= options.gradient_steps <= MAX_GRADIENT_STEPS:
            raise UserError(
                f"--steps must be from 1 to {MAX_GRADIENT_STEPS:,}, got {options.gradient_steps}. "
                "The DHRL paper uses 300."
            )
        if options.covariates and not options.tests:
            raise UserError("--covariate requires --test. Name the column to test with --test.")
        needs_codes = options.tests or options.factors or options.replicates or options.tree_path
        if needs_codes and not inputs.ladder:
            raise UserError(
                "--test, --factor, --tree and --replicate need codes, but this model was fitted "
                "with ladder.enabled=false. Fit it again with ladder.enabled=true."
            )
        self.warnings: list[str] = []
        traits = self._read_traits()
        self.exclusions = find_unreliable_rows(inputs, traits)
        self.reliable_mask = np.ones(len(inputs.items), bool)
        for mask in self.exclusions.values():
            self.reliable_mask &= ~mask
        if self.exclusions and traits.num_columns:
            # Null cells also keep unreliable traits out of --factor and the code descriptions.
            traits = traits.take(pa.array(np.arange(len(traits)), mask=~self.reliable_mask))
        self.variables = VariableSet.read_tables(
            inputs.items.with_columns(traits), options.label_settings, self.warnings
        )
        self.traits = _select_trait_variables(traits)
        batch_column = options.label_settings.batch_column or self._get_fit_setting(
            "labels.batch_column"
        )
        self.batch_variable = (
            self.variables.find_variable(batch_column, is_identifier=True) if batch_column else None
        )
        self.conditions = extract_imaging_conditions(inputs.conditions, self.batch_variable)
        group_column = options.label_settings.group_column
        fit_column = self._get_fit_setting("labels.group_column") or self._get_fit_setting(
            "labels.id_column"
        )
        self.specimens, self.specimen_column = self.variables.compute_specimen_indices(
            fit_column, group_column
        )
        self.groups = self._read_groups(group_column) if group_column else self.specimens
        self.test_variables, self.covariates, self.colour_variables, self.factors = (
            [self.variables.find_variable(name) for name in dict.fromkeys(names)]
            for names in (options.tests, options.covariates, options.colour_by, options.factors)
        )
        self.test_variables, self.covariates = (
            [variable.convert_numbered_classes() for variable in variables]
            for variables in (self.test_variables, self.covariates)
        )
        if names := [factor.name for factor in self.factors if factor.classes]:
            raise UserError(f"--factor must be a numeric column, got {format_list(names)}.")
        if names := [factor.name for factor in self.factors if not factor.has_variation]:
            raise UserError(f"--factor must not be a constant column. Remove {format_list(names)}.")
        self.species = self._match_species()
        self._specimen_rows = [self._find_specimen_row(name) for name in options.specimens]
        self.replicates = [self._align_replicate(replicate) for replicate in options.replicates]
        self._load_cached_image = lru_cache(IMAGE_CACHE_SIZE)(self._load_comparison_image)
        self._get_overall_colour = cache(self._measure_overall_colour)

    @property
    def ladder(self) -> ReportLadder:
        """The ladder autoencoder. Only for sections that require one."""
        assert self.inputs.ladder
        return self.inputs.ladder

    @cached_property
    def dead_code_mask(self) -> np.ndarray:
        """(40,) bool, true for dead codes. All false if the model has no measured code effects."""
        if (effects := self.ladder.code_effects) is None:
            return np.zeros(len(CODE_NAMES), bool)
        return find_dead_codes(effects).ravel()

    @cached_property
    def reconstruction_quality(self) -> ReconstructionQuality | None:
        """The quality that the fit recorded, or else the quality measured on the thumbnails.

        None if neither is available, because the collection lacks training or validation items.
        """
        inputs, ladder = self.inputs, self.ladder
        if inputs.training_history and inputs.training_history.quality:
            return inputs.training_history.quality
        if not {TRAIN, VALIDATION} <= set(inputs.items.split):
            return None
        return ReconstructionQuality.measure_reconstructions(
            inputs.items,
            inputs.load_ladder_images,
            lambda rows: ladder.networks.decode(ladder.codes[rows]),
        )

    def load_comparison_images(self, rows: np.ndarray) -> np.ndarray:
        """Return (n, h, w, 3) uint8 images, cached because all comparisons use similar `rows`."""
        return np.stack([*map(self._load_cached_image, rows.tolist())])

    def load_overall_colours(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n, 3) log colour of each specimen, relative to the collection's."""
        return np.stack([*map(self._get_overall_colour, rows.tolist())])

    @cached_property
    def shape_variables(self) -> list[Variable]:
        """The principal components of the atlas warps. Empty without an atlas."""
        names = self.inputs.preprocessor.plan.shape_names
        return [Variable(name, self.inputs.get_measure(name)) for name in names]

    def describe_exclusions(self, variables: Sequence[Variable]) -> list[str]:
        """Return sentences that count the unreliable images, then those that lack `variables`."""
        masks = dict(self.exclusions)
        is_missing = {column.name: ~column.known_mask & self.reliable_mask for column in variables}
        if names := [f"“{name}”" for name, mask in is_missing.items() if mask.any()]:
            masks[f"a missing value in {' or '.join(names)}"] = np.any([*is_missing.values()], 0)
        return [
            f"The test excluded {format_count(int(mask.sum()), 'image')} with {reason}."
            for reason, mask in masks.items()
        ]

    def analyse_confounding(
        self, rows: np.ndarray, comparison: Comparison, baseline: ConfoundAnalysis | None = None
    ) -> ConfoundAnalysis:
        """Test the imaging conditions of `rows` against the variable of `comparison`.

        The batch is skipped if it is itself the tested variable or a covariate. Overall colour is
        added if illumination is a confound that the background measures too poorly.
        """
        names = {variable.name for variable in (comparison.variable, *comparison.covariates)}
        uses_batch = self.batch_variable is not None and self.batch_variable.name in names
        conditions = [
            condition.select_rows(rows)
            for condition in self.conditions
            if not (condition.is_batch and uses_batch)
        ]
        analysis = analyse_confounding(comparison, conditions, baseline)
        if analysis.collinear_conditions or not any(
            condition.name in BACKGROUND_CONDITION_NAMES
            for condition in analysis.correlated_conditions
        ):
            return analysis
        colours = self.load_overall_colours(rows)
        backgrounds = read_background_colours(self.inputs.conditions)[rows]
        known = np.flatnonzero(~np.isnan(backgrounds).any(1))
        if not len(known) or not has_residual_illumination(
            comparison.select_rows(known), colours[known], backgrounds[known]
        ):
            return analysis
        analysis = replace(analysis, overall_colour=build_overall_colour_condition(colours))
        return check_collinearity(comparison, analysis)

    @cached_property
    def all_labels(self) -> list[Variable]:
        """The label columns, and up to MAX_REPORTED_TAGS single tags."""
        return self.variables.list_label_variables(MAX_REPORTED_TAGS)

    @property
    def reported_labels(self) -> list[Variable]:
        """The labels that the report analyses by default."""
        return self.all_labels[:MAX_REPORTED_LABELS]

    @property
    def user_labels(self) -> list[Variable]:
        """`reported_labels`, or an empty list if the GAN derived the labels from the images."""
        history = self.inputs.training_history
        is_from_gan = history and history.labels_from_gan and not self.options.label_settings.table
        return [] if is_from_gan else self.reported_labels

    @cached_property
    def code_descriptions(self) -> list[CodeDescription]:
        """One description per code, in the order of CODE_NAMES."""
        decode = partial(self.ladder.networks.decode, alpha=True)
        return describe_codes(decode, self.ladder.codes, self.variables, self.ladder.code_effects)

    @cached_property
    def typicality_scores(self) -> np.ndarray:
        """(n, 2) likelihood and rarity."""
        return self.ladder.compute_typicality()

    @cached_property
    def sample_rows(self) -> np.ndarray:
        """A sorted random sample of `sample_size` rows, which includes every --specimen."""
        sample = self.create_rng().permutation(len(self.inputs.items))[: self.options.sample_size]
        rows = list(dict.fromkeys([*self._specimen_rows, *sample]))
        return np.sort(rows[: max(len(sample), len(self._specimen_rows))])

    @cached_property
    def example_rows(self) -> list[int]:
        """The --specimen rows, or else a central row, padded to EXAMPLE_COUNT with typical rows.

        The padding is chosen by farthest-point sampling of reconstructions, or at random if the
        model has no ladder.
        """
        rows, specimen_rows = self.sample_rows, self._specimen_rows
        if not self.inputs.ladder:
            candidates = specimen_rows + self.create_rng().permutation(rows).tolist()
            return list(dict.fromkeys(candidates))[: max(EXAMPLE_COUNT, len(specimen_rows))]
        codes, rarity = self.ladder.codes, self.typicality_scores[rows, 1]
        start_rows = list(dict.fromkeys(specimen_rows)) or [
            int(rows[find_central_row(codes[rows])])
        ]
        typical_rows = self.create_rng().permutation(rows[rarity <= np.median(rarity)])
        candidates = [*start_rows, *typical_rows[:EXAMPLE_CANDIDATE_COUNT].tolist()]
        images = self.ladder.networks.decode(codes[candidates]).reshape(len(candidates), -1)
        distances, indices = euclidean_distances(images), list(range(len(start_rows)))
        while len(indices) < EXAMPLE_COUNT:
            indices.append(int(distances[indices].min(0).argmax()))
        return list(dict.fromkeys(candidates[index] for index in indices))

    def create_rng(self) -> np.random.Generator:
        """Return a newly seeded generator, so that no section depends on which others ran."""
        return np.random.default_rng(self.options.seed)

    def subsample_rows(self, rows: np.ndarray, max_count: int) -> np.ndarray:
        """Return up to `max_count` random `rows`, sorted, keeping a specimen's images together."""
        order = shuffle_by_group(self.specimens[rows], self.options.seed)
        return np.sort(rows[order[:max_count]])

    def _load_comparison_image(self, row: int) -> np.ndarray:
        inputs = self.inputs
        if not inputs.preprocessor.registrar:
            # Without an atlas, the ladder's input is too coarse to show the size of a marking.
            return inputs.load_tiles([row], COMPARISON_IMAGE_SIZE)[0]
        return inputs.preprocessor.render_view(LADDER_VIEW, inputs.decode_thumbnail(row))[..., :3]

    @cached_property
    def _median_tile(self) -> np.ndarray:
        rows = self.subsample_rows(np.flatnonzero(self.reliable_mask), COLOUR_REFERENCE_COUNT)
        return np.median(self.inputs.load_tiles(rows.tolist(), COLOUR_TILE_SIZE), 0)

    def _measure_overall_colour(self, row: int) -> np.ndarray:
        (tile,) = self.inputs.load_tiles([row], COLOUR_TILE_SIZE)
        return measure_overall_colour(tile, self._median_tile)

    def _get_fit_setting(self, name: str) -> str:
        history = self.inputs.training_history
        return str(history.settings.get(name, "")) if history else ""

    def _read_groups(self, column: str) -> np.ndarray:
        """Return (n,) group indices from `column`, with NO_GROUP for conflicting duplicates.

        A detected duplicate in another group than its specimen's first image is mislabelled or a
        false match. Only images with the same specimen id or file may span groups.
        """
        groups, files = self.variables.compute_group_indices(column), self.inputs.items.files
        rows = np.flatnonzero(groups != NO_GROUP)
        _, first_indices, inverse = np.unique(
            self.specimens[rows], return_index=True, return_inverse=True
        )
        first_rows, file_ids = rows[first_indices[inverse]], files.compute_dense_ranks()
        is_conflict = (groups[rows] != groups[first_rows]) & (
            file_ids[rows] != file_ids[first_rows]
        )
        if self.specimen_column:
            ids = self.variables.find_variable(self.specimen_column, is_identifier=True).values
            is_conflict &= ids[rows] != ids[first_rows]
        if conflicts := files.take(rows[is_conflict]):
            self.warnings.append(
                f"Excluded from tests, as duplicates of an image with another {column!r} "
                f"({len(conflicts):,}): {format_list(conflicts)}."
            )
        groups[rows[is_conflict]] = NO_GROUP
        return groups

    def _read_traits(self) -> pa.Table:
        """Return the --traits table joined to the items, or else the model's stored traits."""
        if not (path := self.options.traits_path):
            return self.inputs.traits
        files, objects = build_join_keys(self.inputs.items, [])
        table = read_metadata_columns(path.parent, files, path, self.warnings, objects)
        for column in table.schema:
            if pa.types.is_string(column.type) and column.name not in NON_TRAIT_COLUMNS:
                check_numeric_text(column.name, table[column.name].fill_null("").to_pylist())
        if not _select_trait_variables(table):
            raise UserError(f"{path.name} has no numeric column that varies among these images.")
        return table

    def _match_species(self) -> SpeciesMapping | None:
        """Match the items to the tips of --tree, and add the unmatched names to `warnings`."""
        path, column = self.options.tree_path, self.options.tip_column
        if column and not path:
            raise UserError("--tip-column requires --tree. Give the phylogeny's file as --tree.")
        if not path:
            return None
        species = SpeciesMapping.match_tips(
            read_tree(path, self.warnings), self.variables, column, self.specimens
        )
        self.warnings.append(
            f"Column {species.column!r} matches {len(species.tip_names):,} tips of the tree."
        )
        for description, names in (
            ("Tips with no image", species.tips_without_images),
            ("Species with no tip, excluded from phylogenetic tests", species.species_without_tips),
        ):
            if names:
                self.warnings.append(f"{description} ({len(names):,}): {format_list(names)}.")
        return replace(
            species, tip_indices=np.where(self.reliable_mask, species.tip_indices, NO_TIP)
        )

    def _align_replicate(self, replicate: ReplicateFit) -> tuple[str, np.ndarray, np.ndarray]:
        """Return (name, this model's codes, its codes) for the files that occur once in both."""
        model_index, replicate_index = (
            _index_unique_files(files) for files in (self.inputs.items.files, replicate.files)
        )
        shared_files = [file for file in model_index if file in replicate_index]
        if len(shared_files) < MIN_REPLICATE_IMAGES:
            raise UserError(
                f"{replicate.name} shares {len(shared_files)} file names with this model, but "
                f"--replicate needs {MIN_REPLICATE_IMAGES}. Give another fit of the same directory."
            )
        rows, replicate_rows = (
            [index[file] for file in shared_files] for index in (model_index, replicate_index)
        )
        return replicate.name, self.ladder.codes[rows], replicate.codes[replicate_rows]

    def _find_specimen_row(self, name: str) -> int:
        """Return the row of the file `name`, matched exactly or else by a unique path suffix."""
        files = self.inputs.items.files
        if name in files:
            return files.index(name)
        path = normalise_text(f"/{name}").replace("\\", "/")
        matches = [
            row
            for row, file in enumerate(map(normalise_text, files))
            if path.endswith(f"/{file}") or file.endswith(path)
        ]
        if len(matches) > 1:
            names = format_list(files[row] for row in matches)
            raise UserError(
                f"--specimen {name!r} matches several images: {names}. Give one of them."
            )
        if not matches:
            raise make_unknown_name_error("specimen", name, files[:5000])
        return matches[0]


def _select_trait_variables(traits: pa.Table) -> list[Variable]:
    """Return the non-constant numeric columns of `traits`.

    A `_px` column is dropped if its `_mm` or `_mm2` equivalent has over half as many values.
    """
    variables = {
        column.name: Variable(
            column.name, traits[column.name].cast(pa.float64(), safe=False).to_numpy()
        )
        for column in traits.schema
        if not (pa.types.is_string(column.type) or column.name in NON_TRAIT_COLUMNS)
    }
    for name in [*variables]:
        pixel_trait = variables.get(re.sub("_mm2?$", "_px", name))
        if (
            pixel_trait
            and pixel_trait.name != name
            and variables[name].known_mask.sum() > pixel_trait.known_mask.sum() / 2
        ):
            variables[pixel_trait.name] = variables[name]
    return [
        trait for name, trait in variables.items() if trait.has_variation and trait.name == name
    ]


def _index_unique_files(files: Sequence[str]) -> dict[str, int]:
    """Map each name that occurs exactly once in `files` to its row."""
    counts = Counter(files)
    return {file: row for row, file in enumerate(files) if counts[file] == 1}
