"""Tests of atlas training and registration, and of collections without a common body plan."""

import numpy as np
import pytest
import torch
from PIL import Image

from catalog.images.codec import Photo
from catalog.images.pixels import float_to_uint8, uint8_to_float
from catalog.registration.atlas import Atlas
from catalog.registration.rectify import rectify_image
from catalog.registration.register import register_image
from catalog.registration.registrar import compute_initial_segmentation
from catalog.registration.settings import AtlasSettings
from catalog.registration.solver import localiser
from catalog.registration.warp import make_similarity_matrix
from catalog.synthetic.moths import render_specimen, sample_factors
from trainers.atlas.train import NoBodyPlan, train_atlas
from trainers.backbones.registry import find_backbone, is_cached

HEIGHT, WIDTH, TRAINING_COUNT = 120, 180, 24
FACTORS, EYESPOT_FACTORS = (
    sample_factors(TRAINING_COUNT + 6, 0),
    np.random.default_rng(1).random((TRAINING_COUNT + 6, 4)),
)
MOTHS = [
    render_specimen(factors, HEIGHT, WIDTH, eyespots)
    for factors, eyespots in zip(FACTORS, EYESPOT_FACTORS, strict=True)
]
HELD_OUT_INDICES = range(TRAINING_COUNT, TRAINING_COUNT + 6)


def compute_pupil_position(index):
    """Return the centre of the right hindwing's middle eyespot, from the renderer's formula."""
    length, angle = 0.38 + 0.2 * FACTORS[index, 1], 0.72 + 0.36 * (EYESPOT_FACTORS[index, 1] - 0.5)
    point = (0.02j + 1.56 * length * np.exp(1j * angle)) / 1.15
    return np.array([[(point.real / 3 + 0.5) * WIDTH, (point.imag + 1) / 2 * HEIGHT]])


def train_masked_atlas(images, **settings):
    return train_atlas(images, None, AtlasSettings(**settings), masks_trusted=[True] * len(images))


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    directory = tmp_path_factory.mktemp("atlas")
    train_masked_atlas(MOTHS[:TRAINING_COUNT]).save(directory)
    return Atlas.load(directory)


def compute_transfer_error(atlas):
    point = register_image(atlas, MOTHS[0], None, mask_trusted=True).map_to_atlas(
        compute_pupil_position(0)
    )
    transferred = [
        register_image(atlas, MOTHS[index], None, mask_trusted=True).map_from_atlas(point)
        for index in HELD_OUT_INDICES
    ]
    return np.linalg.norm(
        np.subtract(transferred, [*map(compute_pupil_position, HELD_OUT_INDICES)]), axis=-1
    ).mean()


def test_landmark_transfers_to_held_out_specimens(atlas):
    assert (
        compute_transfer_error(atlas)
        < 1.2
        < 2.5
        < compute_transfer_error(train_masked_atlas(MOTHS[:TRAINING_COUNT], freedom="affine"))
    )


def test_rotated_specimen_is_rectified_identically_without_mirroring(atlas):
    moth = MOTHS[TRAINING_COUNT].copy()
    moth[45:52, 50:57, :3] = 255
    rotated = np.array(Image.fromarray(moth).rotate(140, Image.Resampling.BICUBIC, expand=True))
    first, second = (
        register_image(atlas, item, None, mask_trusted=True) for item in (moth, rotated)
    )
    rectified = [
        uint8_to_float(rectify_image(atlas, *item, 60, 90))
        for item in ((first, moth), (second, rotated))
    ]
    assert (
        np.abs(
            rectified[0][..., :3] * rectified[0][..., 3:]
            - rectified[1][..., :3] * rectified[1][..., 3:]
        ).mean()
        < 0.01
    )
    assert not first.pose.mirrored and not second.pose.mirrored
    assert (second.pose.angle - first.pose.angle) % 360 == pytest.approx(140, abs=2)
    np.testing.assert_allclose(first.shape_scores, second.shape_scores, atol=0.15)


def test_shape_scores_encode_wing_pose(atlas):
    shapes = np.stack(
        [register_image(atlas, image, None, mask_trusted=True).shape_scores[:5] for image in MOTHS]
    )
    for factor in (FACTORS[:, 0], EYESPOT_FACTORS[:, 0]):
        inputs = np.c_[shapes, np.ones(len(shapes))]
        assert np.linalg.lstsq(inputs, factor)[1][0] < 0.15 * len(factor) * factor.var()


def render_fish(index):
    y, x = np.mgrid[-1 : 1 : HEIGHT * 1j, -1.5 : 1.5 : WIDTH * 1j]
    body = np.hypot((x + 0.2) / 1.0, y / (0.35 + 0.01 * index)) < 1
    tail = (np.abs(y) < x - 0.75) & (x < 1.2)
    return float_to_uint8(np.dstack([0.3 + 0 * x, 0.5 + 0.3 * y, 0.7 + 0 * x, body | tail]))


def test_mixed_fish_and_moths_have_no_body_plan():
    assert isinstance(train_masked_atlas([*MOTHS[:12], *map(render_fish, range(12))]), NoBodyPlan)


def test_fish_fails_to_register_to_moth_atlas(atlas):
    assert register_image(atlas, render_fish(0), None, mask_trusted=True).failed


@pytest.mark.parametrize("images", [[], MOTHS[:3], [np.full((9, 9, 4), 255, np.uint8)] * 8])
def test_too_few_usable_masks_give_no_body_plan(images):
    assert isinstance(train_masked_atlas(images), NoBodyPlan)


@pytest.mark.parametrize(
    ("settings", "min_ratio", "max_ratio"),
    [({}, 0.97, 1.03), pytest.param({"remove_light": True}, 0, 0.1, marks=pytest.mark.long)],
)
def test_colour_morphs_are_recoloured_only_on_request(settings, min_ratio, max_ratio):
    """The background colour is correlated with the morph, as it would be under two illuminants."""
    morphs = [MOTHS[0].copy(), MOTHS[0].copy()]
    for morph, colour in zip(morphs, [(200, 60, 30), (200, 180, 30)], strict=True):
        morph[..., :3] = colour
    morph_atlas = train_masked_atlas(morphs * 4, freedom="affine", **settings)
    green_values = []
    for morph in morphs:
        registration = register_image(morph_atlas, morph, None, mask_trusted=True)
        rgba = rectify_image(morph_atlas, registration, morph, 40, 60)
        green_values.append(rgba[rgba[..., 3] == 255, 1].mean())
    assert min_ratio <= abs(green_values[1] - green_values[0]) / (180 - 60) <= max_ratio


def test_scenes_have_no_body_plan(shared_data):
    paths = sorted((shared_data / "coco" / "test").iterdir())[:40]
    segmented_images = [
        compute_initial_segmentation(Photo.from_path(path), None, True).rgba for path in paths
    ]
    assert isinstance(train_atlas(segmented_images, None, AtlasSettings()), NoBodyPlan)


def test_registration_keeps_wing_tips_and_corrects_initial_rotation(shared_data, monkeypatch):
    if not is_cached("facebook/dinov2-small"):
        pytest.skip("DINOv2-small has not been downloaded.")
    network = find_backbone("facebook/dinov2-small", "").load_network()

    def extract_features(rgba):
        return network.extract_patch_features(
            torch.from_numpy(uint8_to_float(rgba)).permute(2, 0, 1)[None]
        )[0]

    paths = sorted((shared_data / "butterflies" / "images").iterdir())[::90]
    segmented_images = [
        compute_initial_segmentation(Photo.from_path(path), None, True).rgba for path in paths
    ]
    butterfly_atlas = train_atlas(segmented_images, extract_features, AtlasSettings())
    retained_fractions = [
        register_image(butterfly_atlas, image, extract_features).alpha.sum() / image[..., 3].sum()
        for image in segmented_images[:6]
    ]
    assert min(retained_fractions) > 0.97 and not butterfly_atlas.metadata.remove_light

    expected = register_image(butterfly_atlas, segmented_images[0], extract_features)
    matrix = localiser.locate_by_outline(butterfly_atlas.matcher, segmented_images[0], False)
    half_rotation = make_similarity_matrix(-1, complex(*butterfly_atlas.matcher.extent))
    monkeypatch.setattr(localiser, "locate_by_outline", lambda *_: matrix @ half_rotation)
    monkeypatch.setattr(
        localiser, "realign_view", lambda matcher, rgba, detection, extract_features: detection
    )
    assert register_image(
        butterfly_atlas, segmented_images[0], extract_features
    ).pose.angle == pytest.approx(expected.pose.angle, abs=3)
