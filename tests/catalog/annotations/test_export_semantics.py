"""Background labels, curved ImageJ ROIs, run-length validation and fuzzing of exports."""

import io
import json
import zipfile
from base64 import b64encode
from contextlib import suppress

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from catalog.annotations.discovery import find_masks
from catalog.annotations.run_length import decode_rle
from catalog.images.codec import Photo, encode_image
from catalog.images.frames import FrameSize
from catalog.runtime.errors import UserError
from mutation import generate_mutations

PHOTO = Photo.from_bytes(encode_image(np.zeros((160, 240, 3), np.uint8)), "a.png")
WING, HOLE, ISLAND = (40, 30, 200, 130), (90, 55, 150, 105), (100, 60, 110, 70)
NOTCH, FULL_FRAME = (180, 20, 220, 50), (0, 0, 240, 160)
WING_MASK = np.pad(np.ones((100, 160), np.uint8), ((30, 30), (40, 40)))


def read_annotation(directory, name, data):
    (directory / name).write_bytes(data)
    return find_masks(directory / name, ["a.png"])[0]["a.png"]


def read_mask(directory, name, data):
    return read_annotation(directory, name, data).rasterise_mask(PHOTO) > 0


def list_corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def encode_labelme(boxes, extra_shapes=()):
    shapes = [{"label": label, "points": list_corners(*box)} for label, box in boxes]
    document = {"shapes": [*shapes, *extra_shapes], "imageHeight": 160, "imageWidth": 240}
    return "a.json", json.dumps(document).encode()


def encode_via(boxes):
    regions = [
        {
            "region_attributes": {"part": label},
            "shape_attributes": {
                "name": "rect",
                "x": x0,
                "y": y0,
                "width": x1 - x0,
                "height": y1 - y0,
            },
        }
        for label, (x0, y0, x1, y1) in boxes
    ]
    return "via.json", json.dumps({"a": {"filename": "a.png", "regions": regions}}).encode()


def encode_cvat(boxes, extra_elements=""):
    """List the boxes in reverse, so that only `z_order` gives the drawing order."""
    elements = [
        f'<box label="{label}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}" z_order="{index}"/>'
        for index, (label, (x0, y0, x1, y1)) in enumerate(boxes)
    ]
    content = "".join(reversed(elements)) + extra_elements
    image = f'<image name="a.png" width="240" height="160">{content}</image>'
    return "a.xml", f"<annotations>{image}</annotations>".encode()


def encode_coco_segmentations(segmentations):
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 240, "height": 160}],
        "categories": [{"id": label, "name": label} for label, _ in segmentations],
        "annotations": [
            {"image_id": 1, "category_id": label, "segmentation": segmentation}
            for label, segmentation in segmentations
        ],
    }
    return "coco.json", json.dumps(document).encode()


def encode_coco(boxes):
    return encode_coco_segmentations(
        [(label, [np.ravel(list_corners(*box)).tolist()]) for label, box in boxes]
    )


def encode_coco_rle(counts, size=(160, 240)):
    return encode_coco_segmentations([("wing", {"counts": counts, "size": size})])


def encode_roi_set(boxes, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for index, (label, box) in enumerate(boxes):
            data = ImagejRoi.frompoints(list_corners(*box), name=label).tobytes()
            archive.writestr(zipfile.ZipInfo(f"{index}.roi"), data, compression)
    return "a_RoiSet.zip", buffer.getvalue()


def encode_spline_roi():
    knots = np.array([[30, 80], [90, 25], [190, 45], [205, 110], [100, 135]], np.float32)
    roi = ImagejRoi.frompoints(knots, name="wing")
    roi.roitype, roi.options = ROI_TYPE.POLYGON, roi.options | ROI_OPTIONS.SPLINE_FIT
    return "a.roi", roi.tobytes()


def encode_rectangle_roi(**fields):
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, left=40, top=30, right=200, bottom=130, **fields)
    return "a.roi", roi.tobytes()


def compress_mask(mask):
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()


@pytest.mark.parametrize(
    "encode_export", [encode_labelme, encode_via, encode_cvat, encode_coco, encode_roi_set]
)
@pytest.mark.parametrize(
    ("boxes", "expected_area"),
    [
        ([("wing", WING), ("_background_", HOLE)], 13_000),
        ([("wing", WING), ("Background", HOLE)], 13_000),
        ([("_background_", HOLE), ("wing", WING)], 13_000),
        ([("wing", WING), ("_background_", HOLE), ("wing", ISLAND)], 13_100),
        ([("background", FULL_FRAME), ("wing", WING)], 16_000),
        ([("wing", WING), ("background", FULL_FRAME)], 16_000),
        ([("wing", WING), ("_background_", NOTCH)], 15_600),
        ([("_background_", NOTCH), ("wing", WING)], 16_000),
        ([("wing", WING), ("__ignore__", NOTCH)], 16_000),
    ],
)
def test_background_shapes_are_subtracted(tmp_path, encode_export, boxes, expected_area):
    assert read_mask(tmp_path, *encode_export(boxes)).sum() == expected_area


def test_only_reserved_labels_are_background_in_regions_and_marks(tmp_path):
    boxes = [("wing", WING), ("_background_", HOLE), ("background", NOTCH)]
    annotation = read_annotation(tmp_path, *encode_labelme(boxes))
    areas = {name: mask.sum() for name, mask in annotation.rasterise_shapes(PHOTO)}
    assert areas == {"wing": 13_000, "background": 1200}
    assert annotation.list_foreground_names() == list(areas)


def test_spline_roi_area_equals_imagej_fill(tmp_path):
    assert read_mask(tmp_path, *encode_spline_roi()).sum() == 16_536


def test_rounded_rectangle_roi_excludes_corners(tmp_path):
    mask = read_mask(tmp_path, *encode_rectangle_roi(rounded_rect_arc_size=60))
    assert mask.sum() == pytest.approx(16_000 - (4 - np.pi) * 30**2, abs=15)


def test_text_roi_has_no_area(tmp_path):
    with pytest.raises(UserError, match="the masks are empty"):
        read_mask(tmp_path, *encode_rectangle_roi(subtype=ROI_SUBTYPE.TEXT, text="scale"))


@pytest.mark.parametrize("density", [0, 0.001, 0.5, 0.999, 1])
def test_decode_rle_inverts_pycocotools_encode(density):
    mask = np.random.default_rng(0).random((160, 240)) < density
    np.testing.assert_array_equal(decode_rle(compress_mask(mask), FrameSize(160, 240)), mask)


def test_truncated_or_extended_rle_string_is_rejected(tmp_path):
    counts = compress_mask(WING_MASK)
    for invalid in [
        *(counts[:length] for length in range(len(counts))),
        counts + "1",
        counts + "é",
    ]:
        with pytest.raises(ValueError, match=r"run[ -]length"):
            decode_rle(invalid, FrameSize(160, 240))
    with pytest.raises(UserError, match=r"coco\.json.*expected 38,400 pixels"):
        read_mask(tmp_path, *encode_coco_rle(counts[:40]))


@pytest.mark.parametrize(
    ("counts", "size"),
    [
        (compress_mask(WING_MASK), ["160", "240"]),
        (compress_mask(WING_MASK), [160.0, 240.0]),
        (["6430", *["100", "60"] * 159, "100", "6430"], [160, 240]),
        (compress_mask(WING_MASK.repeat(2, 0).repeat(2, 1)), [320, 480]),
    ],
    ids=["string-size", "float-size", "string-counts", "scaled"],
)
def test_equivalent_rle_forms_decode_to_same_mask(tmp_path, counts, size):
    np.testing.assert_array_equal(read_mask(tmp_path, *encode_coco_rle(counts, size)), WING_MASK)


@pytest.mark.parametrize(
    ("size", "message"),
    [(["a", 240], "Cannot read"), ([160.5, 240], "integer"), ([160, 160], "size is 160 × 160")],
)
def test_invalid_rle_size_is_rejected(tmp_path, size, message):
    with pytest.raises(UserError, match=message):
        read_mask(tmp_path, *encode_coco_rle([100, 25_500], size))


def test_corrupt_roi_set_is_rejected(tmp_path):
    name, data = encode_roi_set([("wing", WING), ("tail", NOTCH)])
    invalid_stream = data[:35] + b"\xff" * 8 + data[43:]
    renamed_member = b"1.r_i".join(data.rsplit(b"1.roi", 1))
    offset = data.index(b"PK\x01\x02") + 32
    overlong_comment = data[:offset] + b"\xff" + data[offset + 1 :]
    for corrupt_data in (data[:-30], invalid_stream, renamed_member, overlong_comment):
        with pytest.raises(UserError, match=r"RoiSet\.zip is a corrupt ZIP archive"):
            read_mask(tmp_path, name, corrupt_data)


BOXES = [("wing", WING), ("_background_", HOLE)]
BITMAP = b64encode(encode_image(np.ones((4, 4), np.uint8))).decode()
FUZZ_CORPUS = [
    encode_labelme(
        BOXES,
        [
            {"shape_type": "circle", "points": [[50, 50], [60, 50]]},
            {"shape_type": "rectangle", "points": [[50, 50], [60, 70]]},
            {"shape_type": "mask", "points": [[5, 5], [8, 8]], "mask": BITMAP},
        ],
    ),
    encode_via(BOXES),
    encode_cvat(BOXES, '<mask rle="1, 4, 1" left="3" top="4" width="3" height="2"/>'),
    encode_coco(BOXES),
    encode_coco_rle(compress_mask(WING_MASK)),
    encode_coco_rle([6400, 25_600, 6400]),
    encode_roi_set(BOXES),
    encode_roi_set(BOXES, zipfile.ZIP_LZMA),
    encode_spline_roi(),
    encode_rectangle_roi(rounded_rect_arc_size=60),
]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "data"), FUZZ_CORPUS, ids=range(len(FUZZ_CORPUS)))
def test_mutated_export_is_read_or_raises_user_error(tmp_path, name, data):
    for mutated in generate_mutations(data, 60):
        with suppress(UserError):
            assert read_mask(tmp_path, name, mutated).shape == (160, 240)
