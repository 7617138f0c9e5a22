"""Pose estimation and alignment, against known transforms applied with Pillow."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from catalog.segmentation.align import (
    ReferencePose,
    align_to_reference,
    crop_to_specimen,
    estimate_pose,
    fit_reference_pose,
)


def render_specimen(kind, seed):
    """Return an upright specimen centred on a transparent square. A fish faces left."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGBA", (240, 240))
    draw = ImageDraw.Draw(image)
    colour = (*rng.integers(110, 250, 3).tolist(), 255)
    a, b = rng.integers(0, 12, 2).tolist()
    if kind == "fish":
        draw.ellipse((30, 95 - a, 170, 145 + a), colour)
        draw.polygon([(155, 120), (210, 95 - b), (210, 145 + b)], colour)
        draw.polygon([(80, 105), (125 + b, 65 - a), (135, 110)], colour)
        draw.ellipse((48, 108, 60, 120), "black")
    elif kind == "butterfly":
        draw.polygon([(120, 115), (25 + a, 65 + b), (50, 130)], colour)
        draw.ellipse((65 - b, 115, 121, 170), colour)
        draw.ellipse((48 + a, 92, 66 + a, 108), "black")
    else:
        draw.ellipse((45 - a // 3, 45 - b // 3, 195 + a // 3, 195 + b // 3), colour)
        draw.ellipse((80 - a, 62, 112, 95 + b), "black")
    if kind != "fish":
        image.paste(ImageOps.mirror(image.crop((0, 0, 120, 240))), (120, 0))
    return image


def transform_image(image, angle, scale=0.7, mirrored=False):
    image = ImageOps.mirror(image) if mirrored else image
    side = round(240 * scale)
    image = image.rotate(angle, Image.Resampling.BICUBIC).resize(
        (side, side), Image.Resampling.LANCZOS
    )
    return np.pad(np.array(image), ((31, 4), (7, 50), (0, 0)))


def align_premultiplied(rgba, reference):
    pixels = align_to_reference(rgba, estimate_pose(rgba, reference), 48, 80) / 255
    return pixels * pixels[..., 3:]


def compute_angle_difference(first_angle, second_angle):
    return abs((first_angle - second_angle + 180) % 360 - 180)


@pytest.mark.parametrize("kind", ["fish", "butterfly", "round"])
def test_known_pose_is_estimated_and_removed(kind):
    reference = fit_reference_pose([np.array(render_specimen(kind, seed)) for seed in range(12)])
    reference = ReferencePose.model_validate_json(reference.model_dump_json())
    assert reference.mirror == (kind == "fish")
    for seed, angle in enumerate([30, -75, 100, 180, -140, 12], start=100):
        image, mirrored = render_specimen(kind, seed), kind == "fish" and seed % 2 == 1
        query = transform_image(image, angle, mirrored=mirrored)
        original_pose, query_pose = (
            estimate_pose(np.array(image), reference),
            estimate_pose(query, reference),
        )
        assert compute_angle_difference(query_pose.angle, angle) < 4
        assert query_pose.mirrored == mirrored
        assert query_pose.size == pytest.approx(0.7 * original_pose.size, rel=0.02)
        difference = align_premultiplied(query, reference) - align_premultiplied(
            np.array(image), reference
        )
        assert np.abs(difference).mean() < 0.02


@pytest.mark.parametrize("kind", ["fish", "butterfly", "round"])
def test_randomly_oriented_specimens_align_consistently(kind):
    rng = np.random.default_rng(0)
    specimens = [
        transform_image(
            render_specimen(kind, seed), rng.uniform(0, 360), mirrored=rng.random() < 0.5
        )
        for seed in range(20)
    ]
    reference = fit_reference_pose(specimens)
    upright_reference = fit_reference_pose(
        [np.array(render_specimen(kind, seed)) for seed in range(20)]
    )
    poses = [
        estimate_pose(
            align_to_reference(rgba, estimate_pose(rgba, reference), 96, 96), upright_reference
        )
        for rgba in specimens
    ]
    assert len({pose.mirrored for pose in poses}) == 1
    assert max(compute_angle_difference(pose.angle, poses[0].angle) for pose in poses) < 10
    if kind != "round":
        assert reference.aspect == pytest.approx(upright_reference.aspect, rel=0.1)


@pytest.mark.parametrize(("angle", "mirrored"), [(0, True), (90, False)])
def test_majority_orientation_is_reference(angle, mirrored):
    majority = [
        transform_image(render_specimen("fish", seed), angle, mirrored=mirrored)
        for seed in range(7)
    ]
    minority = [
        transform_image(render_specimen("fish", seed), 20, mirrored=not mirrored)
        for seed in range(7, 10)
    ]
    reference = fit_reference_pose(minority + majority)
    pose = estimate_pose(majority[0], reference)
    assert abs(pose.angle) < 3 and not pose.mirrored
    assert estimate_pose(minority[0], reference).mirrored
    assert (reference.aspect < 1) == (angle == 90)


def test_rectangle_keeps_position_size_aspect_and_colour():
    rgba = np.zeros((900, 1200, 4), np.uint8)
    rgba[..., 1] = 255
    rgba[100:300, 200:1000] = (200, 0, 0, 255)
    reference = fit_reference_pose([rgba])
    pose = estimate_pose(rgba, reference)
    assert (pose.x, pose.y, pose.width, pose.height) == pytest.approx((600, 200, 800, 200), abs=2)
    assert pose.scale_by(2.5).size == pytest.approx(2000, abs=5)
    assert reference.aspect == pytest.approx(4, rel=0.01)
    aligned = align_to_reference(rgba, pose, 100, 100)
    assert aligned[50, :, 3].sum() / 255 == pytest.approx(92, abs=0.5)
    assert aligned[:, 50, 3].sum() / 255 == pytest.approx(23, abs=0.5)
    assert aligned[..., 1][aligned[..., 3] > 0].max() == 0, (
        "green from transparent pixels bled into the output"
    )
    assert crop_to_specimen(rgba).shape == (200, 800, 4)


def test_downscaling_antialiases_fine_stripes():
    rgba = np.full((400, 800, 4), 255, np.uint8)
    rgba[:, ::2, :3] = 0
    reference = fit_reference_pose([rgba])
    aligned = align_to_reference(rgba, estimate_pose(rgba, reference), 32, 64)
    assert np.abs(aligned[8:24, 8:56, 0].astype(int) - 127).max() < 10


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (300, 2)])
def test_degenerate_mask_has_pose(shape):
    rgba = np.full((*shape, 4), 255, np.uint8)
    reference = fit_reference_pose([rgba, rgba])
    pose = estimate_pose(rgba, reference)
    assert pose.size == pytest.approx(max(shape), rel=0.05)
    assert align_to_reference(rgba, pose, 64, 64)[..., 3].any()
