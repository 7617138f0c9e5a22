"""Annotations of a photograph with an EXIF orientation are read in the frame that fits it."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps
from roifile import ImagejRoi

from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo
from catalog.images.orientation import orient_points, unorient_points
from catalog.labels.tps import TpsSpecimen, write_tps
from catalog.runtime.errors import UserError
from catalog.sources.landmarks import read_landmarks

TRIANGLE = np.array([(10, 12), (70, 22), (28, 60)])
MARKER_COLOURS = (255, 0, 0), (0, 255, 0), (0, 0, 255)
MARKER_CENTRES = (18, 18), (56, 24), (30, 50)


def write_photo(path, orientation, is_blank=False):
    """Write a triangle with three markers, and return the pixels that Pillow gives per frame."""
    image = Image.new("RGB", (120, 90), "white")
    if not is_blank:
        ImageDraw.Draw(image).polygon(TRIANGLE.ravel().tolist(), "brown")
        for centre, colour in zip(MARKER_CENTRES, MARKER_COLOURS, strict=True):
            image.putpixel(centre, colour)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)
    with Image.open(path) as file:
        return {"stored": np.array(image), "displayed": np.array(ImageOps.exif_transpose(file))}


def locate_markers(rgb):
    return np.array([np.argwhere((rgb == c).all(-1))[0, ::-1] + 0.5 for c in MARKER_COLOURS])


def write_annotation(directory, tool, points, shape):
    if tool == "imagej":
        ImagejRoi.frompoints(points).tofile(path := directory / "a.roi")
    elif tool == "raster":
        mask = Image.new("L", shape[1::-1])
        ImageDraw.Draw(mask).polygon(points.ravel().tolist(), 255)
        mask.save(path := directory / "a_mask.png")
    else:
        document = {"shapes": [{"points": points.tolist()}]}
        document |= {"imageHeight": shape[0], "imageWidth": shape[1]}
        (path := directory / "a.json").write_text(json.dumps(document))
    return find_masks(path, ["a.png"])[0]["a.png"]


@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_landmarks_are_converted_to_displayed_frame(orientation, frame, tmp_path):
    images = write_photo(tmp_path / "a.png", orientation)
    points = [(x, len(images[frame]) - y) for x, y in locate_markers(images[frame])]
    write_tps(tmp_path / "a.tps", [TpsSpecimen([*points, (np.nan, np.nan)], {"IMAGE": "a.png"})])
    landmarks = read_landmarks(tmp_path / "a.tps", tmp_path, ["a.png"])
    assert landmarks.source_frame == frame
    np.testing.assert_allclose(landmarks.points["a.png"][:3], locate_markers(images["displayed"]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_point_conversions_match_pillow(orientation, tmp_path):
    stored, displayed = map(locate_markers, write_photo(tmp_path / "a.png", orientation).values())
    photo = Photo.from_path(tmp_path / "a.png")
    np.testing.assert_array_equal(orient_points(stored, photo), displayed)
    np.testing.assert_array_equal(unorient_points(displayed, photo), stored)


@pytest.mark.parametrize("frame", ["stored", "displayed"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
@pytest.mark.parametrize("tool", ["imagej", "labelme", "raster"])
def test_mask_lies_on_specimen(tool, orientation, frame, tmp_path):
    images = write_photo(tmp_path / "a.png", orientation)
    photo = Photo.from_path(tmp_path / "a.png")
    points = TRIANGLE if frame == "stored" else orient_points(TRIANGLE, photo)
    mask = write_annotation(tmp_path, tool, points, images[frame].shape).rasterise_mask(photo) > 0
    expected = (images["displayed"] != 255).any(-1)
    assert (mask & expected).sum() / (mask | expected).sum() > 0.85


def test_ambiguous_frame_is_refused_unless_format_states_image_size(tmp_path):
    write_photo(tmp_path / "a.png", 3, is_blank=True)
    photo = Photo.from_path(tmp_path / "a.png")
    write_tps(tmp_path / "a.tps", [TpsSpecimen([*TRIANGLE], {"IMAGE": "a.png"})])
    with pytest.raises(UserError, match=r"follow the EXIF orientation of a\.png"):
        read_landmarks(tmp_path / "a.tps", tmp_path, ["a.png"])
    with pytest.raises(UserError, match="has an EXIF orientation"):
        write_annotation(tmp_path, "imagej", TRIANGLE, (90, 120)).rasterise_mask(photo)
    assert write_annotation(tmp_path, "labelme", TRIANGLE, (90, 120)).rasterise_mask(photo)[30, 30]


def test_landmark_file_with_mixed_frames_is_refused(tmp_path):
    frames = {"a.png": "stored", "b.png": "stored", "c.png": "stored", "d.png": "displayed"}
    rows = ["file,x1,y1,x2,y2,x3,y3"]
    for file, frame in frames.items():
        points = locate_markers(write_photo(tmp_path / file, 3)[frame])
        rows.append(",".join([file, *map(str, points.ravel())]))
    (tmp_path / "points.csv").write_text("\n".join(rows))
    with pytest.raises(UserError, match="EXIF orientation"):
        read_landmarks(tmp_path / "points.csv", tmp_path, [*frames])
