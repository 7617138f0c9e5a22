"""Tests of stimulus series, code tables, videos and the output directory of `render`."""

import csv

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from catalog.codes import CODE_NAMES
from catalog.runtime.csv_writer import write_csv
from catalog.runtime.errors import UserError
from studies.stimuli import series
from studies.stimuli.render import Look, render
from studies.stimuli.video import write_video

CODES = np.random.default_rng(0).normal(size=(3, 4, 10)).astype(np.float32).round(3)


def read_csv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_video_frames(path, **options):
    reader = imageio_ffmpeg.read_frames(path, pix_fmt="rgba", bits_per_pixel=32, **options)
    width, height = next(reader)["size"]
    return np.array([np.frombuffer(frame, np.uint8).reshape(height, width, 4) for frame in reader])


def test_traversal_varies_one_code_by_standard_deviations(model):
    traversals = series.build_traversal_series(
        model, ["z3_7", "z3"], CODES[0], steps=3, deviations=2
    )
    assert [traversal.name for traversal in traversals][:2] == ["z3_7", "z3_0"] and len(
        traversals
    ) == 10
    values = model.collection.arrays["codes"][:, 2, 7]
    expected = np.tile(CODES[0], (3, 1, 1))
    expected[:, 2, 7] = values.mean() + np.array([-2, 0, 2]) * values.std()
    np.testing.assert_allclose(traversals[0].codes, expected, atol=1e-5)


def test_interpolation_visits_each_specimen_once(model, paths):
    (interpolation,) = series.interpolation(model, [CODES[0], paths[1], CODES[2]], steps=3)
    middle = model.encode(paths[1])[0]
    expected = [CODES[0], (CODES[0] + middle) / 2, middle, (middle + CODES[2]) / 2, CODES[2]]
    np.testing.assert_allclose(interpolation.codes, expected, atol=1e-6)
    assert interpolation.columns["towards"][2:4] == ("moth0001.png", "specimen 3")


def test_mixture_replaces_only_named_levels_and_codes(model):
    (mixture,) = series.build_mixture_series(model, CODES[0], CODES[1], ["z1", "z4_2"])
    expected = CODES[0].copy()
    expected[0], expected[3, 2] = CODES[1, 0], CODES[1, 3, 2]
    np.testing.assert_array_equal(mixture.codes, [CODES[0], expected, CODES[1]])


def test_code_table_is_rendered_exactly_and_text_is_escaped(model, tmp_path):
    rows = [[text, *codes.ravel()] for text, codes in zip(("a", "<b>", "c"), CODES, strict=True)]
    write_csv(tmp_path / "in.csv", ["step", *CODE_NAMES], rows)
    (tmp_path / "in.csv").write_text((tmp_path / "in.csv").read_text().replace("\na,", "\n=1+1,"))
    image_paths = render(model, series.read_code_series(tmp_path / "in.csv"), tmp_path / "out")
    images = np.array([Image.open(path) for path in image_paths])
    np.testing.assert_allclose(images / 255, model.decode(CODES, alpha=True), atol=0.002)
    table = tmp_path / "out" / "stimuli.csv"
    assert [row["table_step"] for row in read_csv_rows(table)] == ["'=1+1", "<b>", "c"]
    assert [row["picture"] for row in read_csv_rows(table)] == [path.name for path in image_paths]
    np.testing.assert_array_equal(series.read_code_series(table)[0].codes, CODES)
    assert not list((tmp_path / "out").glob("*.mp4"))


def test_totals_row_is_ignored(tmp_path):
    rows = [["a", *CODES[0].ravel()], ["Total", *CODES[0].ravel()]]
    write_csv(tmp_path / "in.csv", ["file", *CODE_NAMES], rows)
    np.testing.assert_array_equal(series.read_code_series(tmp_path / "in.csv")[0].codes, CODES[:1])


def test_semicolon_and_decimal_comma_table_is_parsed(tmp_path):
    lines = [CODE_NAMES, *([f"{value:.3f}" for value in codes.ravel()] for codes in CODES)]
    text = "My codes\r\n" + "\r\n".join(";".join(line) for line in lines).replace(".", ",")
    (tmp_path / "in.csv").write_text(text, encoding="utf-8-sig")
    np.testing.assert_array_equal(series.read_code_series(tmp_path / "in.csv")[0].codes, CODES)


@pytest.mark.parametrize(
    ("names", "value", "message"),
    [
        (CODE_NAMES, "", "row 3 of in.csv, z4_9 is empty"),
        (CODE_NAMES, "inf", "row 3 of in.csv, z4_9 is 'inf'"),
        (CODE_NAMES, "1,5", "row 3 of in.csv, z4_9 is '1,5'"),
        ((*CODE_NAMES[:-1], "other"), "1", "no column z4_9"),
    ],
)
def test_invalid_table_error_names_row_and_column(tmp_path, names, value, message):
    write_csv(tmp_path / "in.csv", names, [[0.5] * 40, [0.5] * 39 + [value]])
    with pytest.raises(UserError, match=message):
        series.read_code_series(tmp_path / "in.csv")


@pytest.mark.parametrize(("suffix", "tolerance"), [("mp4", 4), ("webm", 4), ("mov", 0)])
def test_video_preserves_frames_colours_and_alpha(tmp_path, suffix, tolerance):
    colours = np.uint8([(230, 140, 0, 255), (20, 200, 60, 128), (0, 0, 255, 255)])
    frames = np.broadcast_to(colours[:, None, None], (3, 33, 47, 4))
    write_video(tmp_path / f"a: b.{suffix}", frames, 12)
    # ffmpeg's own VP9 decoder drops the alpha channel.
    options = {"input_params": ["-vcodec", "libvpx-vp9"]} if suffix == "webm" else {}
    decoded = read_video_frames(tmp_path / f"a: b.{suffix}", **options)[:, :33, :47]
    channel_count = 3 if suffix == "mp4" else 4
    assert np.abs(decoded.astype(int) - frames)[..., :channel_count].max() <= tolerance


def test_video_uses_requested_width_and_background(model, tmp_path):
    interpolation = series.interpolation(model, CODES[:2], steps=4)
    image_paths = render(
        model, interpolation, tmp_path, Look(width=100, background="#0000ff", film="mov")
    )
    images = np.array([Image.open(image_path) for image_path in image_paths])
    assert images.shape[2] == 100 and images[..., 3].min() == 255 and images[0, 0, 0, 0] < 80
    np.testing.assert_array_equal(read_video_frames(tmp_path / "interpolation.mov"), images)


def test_render_replaces_only_its_unmodified_output(model, tmp_path):
    output_directory = tmp_path / "out"
    render(model, series.build_reconstruction_series(model, CODES), output_directory)
    (image_path,) = render(
        model, series.build_reconstruction_series(model, CODES[:1]), output_directory
    )
    assert list(output_directory.glob("redrawn*")) == [image_path]
    with pytest.raises(UserError, match="Codes must be finite"):
        render(model, series.build_reconstruction_series(model, CODES * np.inf), output_directory)
    image_path.write_text("retouched")
    with pytest.raises(UserError, match=r"redrawn_0\.png changed"):
        render(model, series.build_reconstruction_series(model, CODES), output_directory)
    with pytest.raises(UserError, match="did not write"):
        render(model, series.build_reconstruction_series(model, CODES), tmp_path)
    assert image_path.read_text() == "retouched"
