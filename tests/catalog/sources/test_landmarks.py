"""Reading landmarks from TPS, CSV and text files."""

import numpy as np
import pytest

from catalog.images.codec import encode_image
from catalog.labels.tps import TpsSpecimen, read_tps, write_tps
from catalog.runtime.errors import UserError
from catalog.sources.landmarks import read_landmarks
from image_encoders import encode_with_pillow

FILES = ["a.png", "b.png", "é c.png"]
POINTS = [[10.5, 20], [70, 45]]


@pytest.fixture
def read_landmark_text(tmp_path):
    for file in FILES:
        (tmp_path / file).write_bytes(encode_image(np.zeros((50, 80, 3), np.uint8)))

    def write_and_read(name, text, encoding="utf-8"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return read_landmarks(tmp_path / name.partition("/")[0], tmp_path, FILES)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.tps", "LM=2\n10.5 30\n70 5\nIMAGE=é c.png\nID=0\n"),
        ("m.TPS", "lm=2\r\n10,50000 30,00000\r\n70 5\r\n\r\nIMAGE=C:\\scans\\É c.TIF\r\nSCALE=0,1"),
        ("m.tps", "LM=2\r10.5\t30\r70 5\rCURVES=1\rPOINTS=1\r3 4\rID=é c\rLM=0\rIMAGE=a.png"),
        ("m.csv", "file,x1,y1,x2,y2\né c.png,10.5,20,70,45\na.png,,,,\n"),
        ("m.csv", "Y 2;X 2;Image;X1;Y1\r\n45;70;é c;10,5;20\r\n"),
        ("m/é c.txt", "10.5\t20\n70 45\n\n"),
        ("m/é c.png.txt", "X,Y\r\n10.5,20\r\n70, 45\r\n"),
    ],
)
def test_formats_give_same_points(read_landmark_text, name, text, encoding):
    points = read_landmark_text(name, text, encoding).points
    assert {file: coordinates.tolist() for file, coordinates in points.items()} == {
        "é c.png": POINTS
    }


@pytest.mark.parametrize("missing_marker", ["-1 -1", "NA NA", "-1.00000 -1.00000"])
def test_missing_landmark_is_nan(read_landmark_text, missing_marker):
    points = read_landmark_text("m.tps", f"LM=2\n{missing_marker}\n70 5\nIMAGE=a.png").points[
        "a.png"
    ]
    np.testing.assert_array_equal(points, [[np.nan, np.nan], [70, 45]])


def test_unused_curves_and_specimens_emit_warnings(read_landmark_text):
    landmarks = read_landmark_text(
        "m.tps", "LM=1\n1 2\nPOINTS=1\n3 4\nIMAGE=a.png\nLM=1\n1 2\nIMAGE=lost.png"
    )
    assert "curves" in landmarks.warnings[0] and "lost.png" in landmarks.warnings[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.tps", "LM=3\n1 2\nIMAGE=a.png", "declares LM=3, but has 1"),
        ("m.tps", "LM3=1\n1 2 3\nIMAGE=a.png", "2D TPS file"),
        ("m.tps", "LM=1\n1 2", "no IMAGE="),
        ("m.tps", "LM=1\n1 two\nIMAGE=a.png", "Line 2 of m.tps"),
        ("m.tps", "LM=1\n1513 271\nIMAGE=a.png", "outside its 80 × 50"),
        (
            "m.tps",
            "LM=1\n1 2\nIMAGE=a.png\nLM=2\n1 2\n3 4\nIMAGE=b.png",
            "a.png has 1, b.png has 2",
        ),
        ("m.tps", "LM=1\n1 2\nIMAGE=a.png\nLM=1\n1 3\nIMAGE=a.png", "both match 'a.png'"),
        ("m.tps", "LM=1\n1 2\nIMAGE=other.png", "matches an image"),
        ("m.tps", "LM=0\nIMAGE=a.png", "has no landmarks"),
        ("m.csv", "file,x1,y1,x2\na.png,1,2,3", "file, x1, y1"),
        ("m.csv", "file,x1,y1\na.png,1,", "Row 2 of m.csv"),
        ("m.csv", 'file,x1,y1\na.png,"1,020",5', "may separate thousands"),
        ("m/a.txt", "1 2 3", "two numbers"),
    ],
)
def test_invalid_landmarks_error_names_cause(read_landmark_text, name, text, message):
    with pytest.raises(UserError, match=message):
        read_landmark_text(name, text)


def test_tps_round_trip(tmp_path):
    specimen = TpsSpecimen([(1.25, 2), (3, 4)], {"IMAGE": "=a b.png", "SCALE": "0.5"})
    write_tps(tmp_path / "m.tps", [specimen])
    assert read_tps(tmp_path / "m.tps", []) == [
        TpsSpecimen(specimen.points, {"LM": "2"} | specimen.keywords)
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tps_is_detected_by_content(tmp_path, encoding):
    (tmp_path / "a.png").write_bytes(encode_with_pillow("PNG"))
    (tmp_path / "points.txt").write_text("\nlm = 1\n10 4\nIMAGE=a.png\n", encoding)
    landmarks = read_landmarks(tmp_path / "points.txt", tmp_path, ["a.png"])
    assert landmarks.points["a.png"].tolist() == [[10, 60]]


@pytest.mark.parametrize("row", ["a;1.000,5;4", 'a;"1,000.5";4', "a;1 000,5;4", "a;１０００．５;4"])
def test_thousands_separators_are_parsed(tmp_path, row):
    (tmp_path / "a.png").write_bytes(encode_with_pillow("PNG", np.zeros((9, 1200), np.uint8)))
    (tmp_path / "t.csv").write_text(f"```csv\nfile;x1;y1\n{row}\n```\n", "utf-8")
    landmarks = read_landmarks(tmp_path / "t.csv", tmp_path, ["a.png"])
    assert landmarks.points["a.png"].tolist() == [[1000.5, 4]]
