"""The training record that a model directory stores for the report."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file

from catalog.images.pixels import float_to_uint8
from catalog.labels.items import TRAIN, VALIDATION, Items, SkippedFile
from catalog.runtime.atomic import write_arrays
from studies.statistics.detail import compute_detail_score
from studies.statistics.scores import PixelPca, compute_image_mse, compute_psnr

TRAINING_FILE, RECONSTRUCTIONS_FILE = "training.json", "reconstructions.safetensors"
MAX_PIXELS = 8_000_000
EXAMPLE_COUNT = 8


def shuffle_split_rows(items: Items, split: str) -> np.ndarray:
    """Return the rows of `split` in the fixed random order used to measure and show quality."""
    return np.random.default_rng(0).permutation(items.get_split_rows(split))


class ReconstructionQuality(BaseModel, frozen=True, arbitrary_types_allowed=True):
    """The reconstruction quality of validation images, for the ladder and a PCA baseline."""

    validation_psnr: float
    pca_psnr: float
    images: int
    """The number of validation images that were scored."""
    pca_images: int
    """The number of training images to which the PCA was fitted."""
    details: tuple[float, float] | None = None
    """With an atlas, the fraction of fine detail that the ladder and PCA reconstruct."""
    examples: np.ndarray
    """(3, n, h, w, 3) uint8: originals, ladder reconstructions and PCA reconstructions."""

    @property
    def is_worse_than_pca(self) -> bool:
        """Whether PCA has the higher PSNR and, with an atlas, also the higher detail score."""
        is_coarser = not self.details or self.details[0] < self.details[1]
        return self.validation_psnr < self.pca_psnr and is_coarser

    @classmethod
    def measure_reconstructions(
        cls,
        items: Items,
        load_images: Callable[[np.ndarray], np.ndarray],
        reconstruct_rows: Callable[[np.ndarray], np.ndarray],
        load_alphas: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> "ReconstructionQuality":
        """Score the validation split, with up to MAX_PIXELS (but at least 64 images) per split.

        Each function takes rows of `items`. `load_images` and `reconstruct_rows` return
        (n, h, w, 3) images on white. `load_alphas` returns (n, h, w) masks in 0..1, and enables
        the detail scores.
        """
        max_count = max(64, MAX_PIXELS // load_images(np.arange(1))[..., 0].size)
        train_rows, validation_rows = (
            shuffle_split_rows(items, split)[:max_count] for split in (TRAIN, VALIDATION)
        )
        train_images, originals = load_images(train_rows), load_images(validation_rows)
        ladder_images = reconstruct_rows(validation_rows)
        pca_images = PixelPca(train_images).reconstruct_images(originals)
        details = None
        if load_alphas:
            alphas = load_alphas(validation_rows)
            details = (
                compute_detail_score(originals, ladder_images, alphas),
                compute_detail_score(originals, pca_images, alphas),
            )
        examples = [images[:EXAMPLE_COUNT] for images in (originals, ladder_images, pca_images)]
        return cls(
            details=details,
            validation_psnr=compute_psnr(compute_image_mse(originals, ladder_images)),
            pca_psnr=compute_psnr(compute_image_mse(originals, pca_images)),
            images=len(originals),
            pca_images=len(train_images),
            examples=float_to_uint8(np.stack(examples)),
        )


class TrainingHistory(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """The contents of TRAINING_FILE."""

    splits: dict[str, int]
    """The number of images in each split."""
    skipped: list[SkippedFile]
    settings: dict[str, object]
    """The fit's settings, by dotted name."""
    versions: dict[str, str]
    curves: dict[str, list[dict[str, float]]]
    """For each stage, the metrics of each logged step."""
    classification: dict | None
    """The held-out classification scores."""
    labels_from_gan: bool
    quality: ReconstructionQuality | None

    def save_history(self, directory: Path) -> None:
        """Write TRAINING_FILE to `directory`, and any example images to RECONSTRUCTIONS_FILE."""
        text = self.model_dump_json(exclude={"quality": {"examples"}})
        (directory / TRAINING_FILE).write_text(text, encoding="utf-8")
        if self.quality:
            write_arrays(directory / RECONSTRUCTIONS_FILE, {"examples": self.quality.examples})

    @classmethod
    def load_history(cls, directory: Path) -> "TrainingHistory":
        """Read the files that `save_history` wrote to `directory`."""
        fields = json.loads((directory / TRAINING_FILE).read_bytes())
        settings = fields["settings"]
        # Release 0.2.0 stored the closed form as linear heads with steps=1.
        if settings.get("ladder.linear_heads") and settings.get("ladder.steps") == 1:
            settings.setdefault("ladder.solver", "closed")
        if fields["quality"]:
            fields["quality"] |= load_file(directory / RECONSTRUCTIONS_FILE)
        return cls.model_validate(fields)
