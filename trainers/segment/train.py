"""Train the segmenter on a few masks, and export it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from catalog.images.codec import resize_image
from catalog.runtime.progress import Progress
from trainers.backbones.registry import find_backbone
from trainers.onnx_export import export_onnx
from trainers.segment.augmentation import (
    augment_example,
    inpaint_specimen,
    resize_to_square,
    select_diverse_backgrounds,
)
from trainers.segment.network import (
    CELLS_PER_PATCH_SIDE,
    EdgeNetwork,
    PatchFeatures,
    PatchHead,
    SegmenterNetwork,
    compute_edge_features,
)
from trainers.segment.settings import SegmentSettings
from trainers.simple_loop import train_network


def train_segmenter(
    examples: Sequence[np.ndarray],
    unlabelled_images: Sequence[np.ndarray],
    settings: SegmentSettings,
    seed: int,
    progress: Progress,
) -> SegmenterNetwork:
    """Train the patch head and the edge network on augmentations of `examples`.

    `examples` are (h, w, 4) uint8, with the mask as the fourth channel. `unlabelled_images` are (h,
    w, 3) uint8 without masks, and supply backgrounds for augmentation.
    """
    rng = np.random.default_rng(seed)
    backbone = PatchFeatures(find_backbone(settings.backbone, "segment.backbone"), settings.size)

    def extract_features(task: str, images: list[np.ndarray]) -> Tensor:
        features = []
        for image in images:
            features.append(backbone(_stack_images([image])[:, :3]))
            progress.update(task, len(features), len(images))
        return torch.cat(features)

    views = [resize_to_square(example, backbone.size) for example in examples]
    features = extract_features("Encoding masked images", views)
    backgrounds = []
    if unlabelled_images and settings.backgrounds:
        references = np.stack([resize_to_square(example[..., :3], 64) for example in examples])
        candidates = np.stack([resize_to_square(image, 64) for image in unlabelled_images])
        indices = select_diverse_backgrounds(references, candidates, settings.backgrounds)
        images = [resize_to_square(unlabelled_images[index], backbone.size) for index in indices]
        # The deepest layer alone is the most robust to clutter that the masks do not include.
        last_layer = slice(-backbone.feature_width, None)
        unlabelled = extract_features("Collecting backgrounds", images)[..., last_layer]
        predictions = _predict_patches(
            features[..., last_layer], _stack_images(views)[:, 3:], unlabelled
        )
        for image, prediction in zip(images, predictions, strict=True):
            probability = resize_image(prediction[..., None], backbone.size, backbone.size)[..., 0]
            if (background := inpaint_specimen(image, probability, rng)) is not None:
                backgrounds.append(background)

    augmented = [
        augment_example(examples[index % len(examples)], backgrounds, backbone.size, rng)
        for index in range(settings.views)
    ]
    features = torch.cat([features, extract_features("Encoding augmented images", augmented)])
    colours, masks = _stack_images(views + augmented).split(3, dim=1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = train_patch_head(features, masks, settings.steps, progress)
        edges = train_edge_network(head, features, colours, masks, settings.steps, progress)
    return SegmenterNetwork(backbone, head, edges).eval()


def export_segmenter(segmenter: SegmenterNetwork, example: np.ndarray, path: Path) -> None:
    """Write `segmenter` to `path` as an ONNX graph, traced on the uint8 image `example`."""
    image = resize_to_square(example[..., :3], segmenter.size)
    # Inference uses one image at a time, and fixed shapes export faster.
    export_onnx(segmenter, {"picture": image[None]}, ["logit"], path, ({},))


def _stack_images(images: list[np.ndarray]) -> Tensor:
    """Stack (h, w, c) `images` into an (n, c, h, w) tensor."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def _predict_patches(features: Tensor, masks: Tensor, unlabelled: Tensor) -> np.ndarray:
    """Return (n, grid, grid) specimen probabilities, by logistic regression on single patches."""
    coverage = functional.adaptive_avg_pool2d(masks, features.shape[1]).flatten()
    is_specimen = (coverage > (coverage.min() + coverage.max()) / 2).numpy()
    model = LogisticRegression(alpha=len(is_specimen) / 10, max_iter=500)
    model.fit(features.flatten(0, 2).numpy(), is_specimen)
    prediction = model.predict_proba(unlabelled.flatten(0, 2).numpy())[:, 1]
    return prediction.reshape(unlabelled.shape[:3]).astype(np.float32)


def _drop_channels(features: Tensor, dropout_rate: float) -> Tensor:
    """Drop entire channels, so that errors are spatially correlated, as real ones are."""
    return features * functional.dropout(torch.ones_like(features[:, :1, :1]), dropout_rate)


def train_patch_head(features: Tensor, masks: Tensor, steps: int, progress: Progress) -> PatchHead:
    """Train a head from (n, grid, grid, d) `features` to (n, 1, size, size) `masks`."""
    head = PatchHead(features.shape[-1])
    targets = functional.adaptive_avg_pool2d(masks, CELLS_PER_PATCH_SIDE * features.shape[1])

    def compute_loss() -> Tensor:
        rows = torch.randint(len(features), (4,))
        logits = head(_drop_channels(features[rows], 0.3))
        return functional.binary_cross_entropy_with_logits(logits, targets[rows])

    train_network(head, compute_loss, 2e-3, steps, "Training the patch head", progress)
    return head


def train_edge_network(
    head: PatchHead, features: Tensor, images: Tensor, masks: Tensor, steps: int, progress: Progress
) -> EdgeNetwork:
    """Train the edge network on crops around the errors of `head` on (n, 3, s, s) `images`."""
    # The head is nearly perfect on its training images. Dropout simulates its errors on new ones.
    with torch.no_grad():
        edge_features = torch.cat(
            [
                compute_edge_features(image[None], head(_drop_channels(patches[None], 0.7)))
                for image, patches in zip(images, features, strict=True)
            ]
        )
    side, size = 40, masks.shape[-1]
    errors = ((4 * edge_features[:, 0]).sigmoid() - masks[:, 0]).abs()
    error_points = torch.nonzero(errors >= errors.max().clamp(max=0.1))
    stacked = torch.cat([edge_features, masks], 1)
    edges = EdgeNetwork()

    def compute_loss() -> Tensor:
        crops = []
        for view, *centre in error_points[torch.randint(len(error_points), (12,))].tolist():
            jitter = torch.randint(side // 4, 3 * side // 4, (2,))
            top, left = (torch.tensor(centre) - jitter).clamp(0, size - side).tolist()
            crops.append(stacked[view, :, top : top + side, left : left + side])
        batch = torch.stack(crops).contiguous(memory_format=torch.channels_last)
        return functional.binary_cross_entropy_with_logits(edges(batch[:, :-1]), batch[:, -1:])

    train_network(edges, compute_loss, 1e-2, steps, "Training the edge network", progress)
    return edges
