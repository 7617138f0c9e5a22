"""Metrics for reconstruction and classification."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from catalog.labels.label_matrix import UNKNOWN, YES, LabelMatrix


def compute_image_mse(images: np.ndarray, reconstructions: np.ndarray) -> np.ndarray:
    """Return the (n,) mean squared error of each reconstruction."""
    return np.square(images - reconstructions).reshape(len(images), -1).mean(1)


def compute_psnr(squared_errors: np.ndarray) -> float:
    """Return the PSNR in decibels, from squared errors of pixels in 0..1."""
    return float(-10 * np.log10(max(squared_errors.mean(), 1e-10)))


class PixelPca:
    """A linear baseline: PCA of pixels, with as many components as the ladder has codes."""

    def __init__(self, images: np.ndarray) -> None:
        pixels = images.reshape(len(images), -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            component_count = min(LEVEL_COUNT * CODES_PER_LEVEL, *pixels.shape)
            self._pca = PCA(component_count, random_state=0).fit(pixels)

    def encode_images(self, images: np.ndarray) -> np.ndarray:
        return self._pca.transform(images.reshape(len(images), -1))

    def reconstruct_images(self, images: np.ndarray) -> np.ndarray:
        pixels = self._pca.inverse_transform(self.encode_images(images))
        return pixels.reshape(images.shape).clip(0, 1)


def compute_calibration_error(
    probabilities: np.ndarray, ground_truth: np.ndarray, bin_count: int = 10
) -> float:
    """Return the expected calibration error over `bin_count` bins of equal width."""
    bin_indices = np.minimum((probabilities * bin_count).astype(int), bin_count - 1)
    gaps = np.bincount(bin_indices, probabilities - ground_truth)
    return float(np.abs(gaps).sum() / max(len(ground_truth), 1))


def compute_classification_metrics(probabilities: np.ndarray, labels: LabelMatrix) -> dict:
    """Return metrics of (n, labels) `probabilities` over the known labels, with chance baselines.

    mAP is the mean over labels that occur. Precision, recall and F1 are micro-averaged. The
    prediction is the most probable label of an exclusive column, and any other label above 0.5.
    """
    truth, column_indices = labels.to_dense(), labels.column_indices
    is_known, is_present = truth != UNKNOWN, truth == YES
    predicted, column_metrics = probabilities > 0.5, {}
    for index, column in enumerate(labels.columns):
        mask, rows = column_indices == index, labels.known[:, index]
        if column.exclusive:
            predicted[:, mask] = probabilities[:, mask].argmax(1)[:, None] == np.arange(mask.sum())
        if column.exclusive and rows.any():
            column_metrics[column.name] = {
                "images": int(rows.sum()),
                "accuracy": float((predicted & is_present)[:, mask].sum() / rows.sum()),
                "commonest_class": float(is_present[:, mask].sum(0).max() / rows.sum()),
            }
    per_label = {
        name: {
            "images": int(positives.sum()),
            "average_precision": float(average_precision_score(positives[rows], scores[rows])),
            "frequency": float(positives[rows].mean()),
        }
        for name, positives, rows, scores in zip(
            labels.names, is_present.T, is_known.T, probabilities.T, strict=True
        )
        if positives.any()
    }
    true_count, predicted_count = (predicted & is_present).sum(), (predicted & is_known).sum()
    return {
        "mAP": sum(label["average_precision"] for label in per_label.values())
        / max(len(per_label), 1),
        "mAP_by_chance": sum(label["frequency"] for label in per_label.values())
        / max(len(per_label), 1),
        "F1": float(2 * true_count / max(predicted_count + is_present.sum(), 1)),
        "precision": float(true_count / max(predicted_count, 1)),
        "recall": float(true_count / max(is_present.sum(), 1)),
        "calibration_error": compute_calibration_error(
            probabilities[is_known], is_present[is_known]
        ),
        "columns": column_metrics,
        "labels": per_label,
    }
