"""Annotation tool exports, compared with analytically defined shapes."""

import json
import zipfile
from base64 import b64encode
from itertools import groupby

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from roifile import ROI_TYPE, ImagejRoi

from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo, encode_image
from catalog.runtime.errors import UserError

Y, X = np.indices((60, 90)) + 0.5
PHOTO = Photo.from_bytes(encode_image(np.zeros((60, 90, 3), np.uint8)), "a.jpg")
CORNERS = [[10, 10], [80, 10], [10, 50]]
TRIANGLE = (X > 10) & (Y > 10) & ((X - 10) / 70 + (Y - 10) / 40 < 1)
BOX, OVAL = (abs(X - 45) < 35) & (abs(Y - 30) < 20), np.hypot((X - 45) / 35, (Y - 30) / 20) < 1
DISC, CROPPED_TRIANGLE = np.hypot(X - 45, Y - 30) < 20, TRIANGLE[10:50, 10:80]


def encode_run_lengths(flat_mask):
    return [0] * int(flat_mask[0]) + [len([*run]) for _, run in groupby(flat_mask)]


def make_labelme(shape_type, points, **extra_fields):
    shapes = [{"label": "wing", "shape_type": shape_type, "points": points} | extra_fields]
    return "a.json", json.dumps({"shapes": shapes, "imagePath": "..\\photos\\a.jpg"})


def make_via(**shape):
    region = {"shape_attributes": shape, "region_attributes": {"part": "wing"}}
    images = {"a.jpg1": {"filename": "a.jpg", "regions": [region]}}
    images["b.jpg2"] = {"filename": "b.jpg", "regions": []}
    return "via.json", json.dumps({"_via_img_metadata": images})


def make_coco(segmentation, height=60):
    document = {"images": [{"id": 7, "file_name": "a.jpg", "width": 90, "height": height}]}
    document["annotations"] = [{"image_id": 7, "category_id": 3, "segmentation": segmentation}]
    return "instances.json", json.dumps(document | {"categories": [{"id": 3, "name": "wing"}]})


def make_cvat(tag, **attributes):
    attribute_text = " ".join(f'{key}="{value}"' for key, value in attributes.items())
    image = (
        f'<image name="a.jpg" width="90" height="60"><{tag} label="wing" {attribute_text}/></image>'
    )
    return "annotations.xml", f"<annotations>{image}</annotations>"


COMPRESSED_RLE = coco_mask.encode(np.asfortranarray(TRIANGLE, np.uint8))["counts"].decode()
BASE64_PNG = b64encode(encode_image(CROPPED_TRIANGLE.astype(np.uint8))).decode()
EXPORTS = [
    (*make_labelme("polygon", CORNERS), TRIANGLE),
    (*make_labelme("rectangle", [[80, 50], [10, 10]]), BOX),
    (*make_labelme("circle", [[45, 30], [45, 10]]), DISC),
    (*make_labelme("mask", [[10, 10], [79, 49]], mask=BASE64_PNG), TRIANGLE),
    (*make_via(name="polygon", all_points_x=[10, 80, 10], all_points_y=[10, 10, 50]), TRIANGLE),
    (*make_via(name="rect", x=10, y=10, width=70, height=40), BOX),
    (*make_via(name="ellipse", cx=45, cy=30, rx=20, ry=35, theta=np.pi / 2), OVAL),
    (*make_coco([np.ravel(CORNERS).tolist()]), TRIANGLE),
    (*make_coco({"counts": encode_run_lengths(TRIANGLE.T.ravel()), "size": [60, 90]}), TRIANGLE),
    (*make_coco({"counts": COMPRESSED_RLE, "size": [60, 90]}), TRIANGLE),
    (*make_cvat("polygon", points="10,10;80,10;10,50"), TRIANGLE),
    (*make_cvat("box", xtl=25, ytl=-5, xbr=65, ybr=65, rotation=90), BOX),
    (
        *make_cvat(
            "mask",
            rle=str(encode_run_lengths(CROPPED_TRIANGLE.ravel()))[1:-1],
            left=10,
            top=10,
            width=70,
            height=40,
        ),
        TRIANGLE,
    ),
]


def read_shapes(source):
    annotations, _ = find_masks(source, ["a.jpg", "b.jpg"])
    assert [*annotations] == ["a.jpg"]
    return dict(annotations["a.jpg"].rasterise_shapes(PHOTO))


def compute_iou(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


@pytest.mark.parametrize(("name", "text", "expected"), EXPORTS, ids=range(len(EXPORTS)))
def test_export_yields_labelled_shape(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert compute_iou(read_shapes(tmp_path / name)["wing"], expected) > 0.98
    (tmp_path / "a.jpg").write_bytes(PHOTO.data)
    assert compute_iou(read_shapes(tmp_path)["wing"], expected) > 0.98


def test_imagej_rois_match_photograph_by_file_name(tmp_path):
    triangle = ImagejRoi.frompoints(CORNERS, name="0030-0045")
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, left=10, top=10, right=80, bottom=50, name="eye")
    triangle.tofile(tmp_path / "a.roi")
    assert compute_iou(read_shapes(tmp_path / "a.roi")[""], TRIANGLE) > 0.98
    with zipfile.ZipFile(tmp_path / "a_RoiSet.zip", "w") as archive:
        archive.writestr("eye.roi", oval.tobytes())
    assert compute_iou(read_shapes(tmp_path / "a_RoiSet.zip")["eye"], OVAL) > 0.98


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{", "Cannot read"),
        ("a.json", "[" * 10**5, "Cannot read"),
        ("a.json", '{"shapes": [{}]}', "'points' is missing"),
        ("a.xml", "<annotation/>", "CVAT for images"),
        ("a.roi", "text", "Cannot read"),
        (*make_labelme("polygon", [[0, 0], [1e12, 0], [0, 5]]), "outside the image"),
        (*make_coco({"counts": [5, 5], "size": [60, 90]}), "do not sum to the image size"),
        (*make_coco([[0, 0, 9, 0, 0, 9]], height=90), "is 90 × 90"),
    ],
    ids=range(8),
)
def test_invalid_export_error_names_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_shapes(tmp_path / name)


def test_real_exports_match_reference_mask(shared_data):
    directory = shared_data / "unusual"
    photo, expected = (
        Photo.from_path(next(directory.glob(f"{name}.png"))) for name in ("reference", "mask")
    )
    for export_path in (directory / "outlines").iterdir():
        (annotation,) = find_masks(export_path, ["reference.png"])[0].values()
        mask = annotation.rasterise_mask(photo) > 0
        assert compute_iou(mask, expected.decode_rgba()[..., 0] > 127) >= 0.95, export_path.name
