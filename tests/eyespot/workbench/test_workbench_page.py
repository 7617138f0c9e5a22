"""End-to-end workbench tests in Chromium, from photographs to a trait table and figures.

The tests share one project and must run in file order.
"""

import re
import shlex
import signal
import subprocess
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from browser_helpers import assert_passes_axe, drop_files
from catalog.annotations.discovery import find_masks
from catalog.images.codec import Photo
from synthetic_scenes import write_moths_with_card

IMAGE_COUNT, JOB_TIMEOUT_MS = 24, 400_000
SETTINGS = "backbone.name=ladder", "gan.enabled=false", "ladder.widths=16,16,16,16"
SETTINGS += ("ladder.solver=closed",)
LABEL_CSV = "file;<b>side</b>\n" + "".join(
    f"m{index:02};{'ab'[index % 2]}\n" for index in range(IMAGE_COUNT)
)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(scope="module")
def true_masks(image_directory):
    (image_directory / "<i>torn.jpg").write_bytes(b"\xff\xd8\xff")
    return write_moths_with_card(image_directory, IMAGE_COUNT)


@pytest.fixture(scope="module")
def server_url(command, image_directory, true_masks):
    settings = [f"--set={setting}" for setting in (*SETTINGS, "segment.backbone=/no/network")]
    arguments = [command, "open", image_directory, "--no-browser", *settings]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=90)[1], server.returncode) == ("", 0)


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def drag_pointer(page, viewer_name, *relative_points):
    """Drag through `relative_points` (fractions of the image size). A single point clicks."""
    svg = page.get_by_role("application", name=viewer_name)
    svg.scroll_into_view_if_needed()
    first_point, *other_points = svg.evaluate(
        """(svg, points) => points.map(([x, y]) => {
            const { width, height } = svg.querySelector("image").getBBox();
            const point = new DOMPoint(x * width, y * height).matrixTransform(svg.getScreenCTM());
            return [point.x, point.y];
        })""",
        [list(point) for point in relative_points],
    )
    page.mouse.move(*first_point)
    page.mouse.down()
    for point in other_points:
        page.mouse.move(*point)
    page.mouse.up()


def run_job(page, name):
    click_button(page, name)
    section = page.locator("section", has=page.get_by_role("button", name="Stop"))
    title = section.locator("h3").inner_text()
    expect(section).to_have_count(0, timeout=JOB_TIMEOUT_MS)
    section = page.locator("section", has=page.get_by_role("heading", name=title, exact=True))
    expect(section.get_by_role("status").first).to_have_text("Done.")


def download_file(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).first.click()
    return download.value.path()


def test_photographs_step_accepts_dropped_table(page, server_url):
    page.goto(server_url)
    expect(page.get_by_role("row", name="<i>torn.jpg")).to_contain_text("corrupt")
    drop_files(page, {"labels.csv": LABEL_CSV.encode("utf-16")})
    expect(page.get_by_role("checkbox", name="<b>side</b>")).to_be_checked()
    expect(page.get_by_role("row", name="m01.png")).to_have_text("m01.pngb")
    expect(page.locator("code")).to_contain_text("--labels=./eyespot-study/given/labels.csv")
    assert_passes_axe(page)
    click_button(page, "m03.png")
    click_button(page, "Zoom in")
    view_box = page.get_by_role("application").get_attribute("viewBox").split()
    assert float(view_box[2]) == pytest.approx(160 / 1.5)


def test_mask_correction_propagates_to_other_images(page, server_url, image_directory, true_masks):
    page.goto(f"{server_url}#cutouts")
    expect(page.get_by_text(f"All {IMAGE_COUNT} are up to date")).to_be_visible()
    other_preview = page.get_by_role("button", name="m01.png").locator("img")

    def is_card_masked_out():
        response = page.request.get(server_url + other_preview.get_attribute("src"))
        red, _, blue = (
            Photo.from_bytes(response.body(), "").decode_rgba()[4:8, 50:70, :3].mean((0, 1))
        )
        return blue > red + 30

    assert not is_card_masked_out()
    page.get_by_role("button", name="m00.png").click()
    click_button(page, "Not specimen")
    drag_pointer(page, "Mask of", (0.3, 0.05), (0.42, 0.05))
    assert_passes_axe(page)
    click_button(page, "Save this mask")
    expect(other_preview).to_have_attribute("src", re.compile("version=1"))
    assert is_card_masked_out()
    expect(page.get_by_text("Mask correction uses colour only")).to_be_visible()
    annotation = find_masks(image_directory / "eyespot-study" / "masks", [*true_masks])[0][
        "m00.png"
    ]
    mask = annotation.rasterise_mask(Photo.from_path(image_directory / "m00.png")) > 0
    assert (mask != true_masks["m00.png"]).mean() < 0.03


def test_fit_is_estimated_stopped_and_resumed(page, server_url):
    page.goto(f"{server_url}#fit")
    command_line = page.locator("code")
    expect(command_line).to_contain_text("--masks=eyespot-study/masks")
    page.get_by_label("Use the masks").uncheck()
    expect(
        page.get_by_text(re.compile(r"Would fit 25 images.*Estimate for this machine"))
    ).to_be_visible(timeout=JOB_TIMEOUT_MS)
    expect(command_line).not_to_contain_text("--masks")
    click_button(page, "Start the fit")
    expect(page.get_by_role("progressbar")).to_be_visible(timeout=JOB_TIMEOUT_MS)
    click_button(page, "Stop")
    click_button(page, "Resume")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.goto("about:blank")
    page.goto(f"{server_url}#fit")
    expect(page.get_by_role("button", name="Fit again")).to_be_visible(timeout=JOB_TIMEOUT_MS)
    expect(page.locator(".verdict li").first).to_be_visible()
    assert_passes_axe(page)


def test_atlas_landmarks_and_regions(page, server_url, true_masks):
    page.goto(f"{server_url}#atlas")
    for number, left in enumerate((0.1, 0.6), 1):
        drag_pointer(
            page, "Outlines on", (left, 0.2), (left + 0.3, 0.2), (left + 0.3, 0.6), (left, 0.6)
        )
        expect(page.get_by_role("button", name=f"Remove {number} region {number}")).to_be_visible()
    for name in ("Remove 2 region 2", "Remove 1 region 1"):
        click_button(page, name)
        expect(page.get_by_role("button", name=name)).to_have_count(0)
    page.get_by_label("Name of the region").fill("left wing")
    for corner in [(0.02, 0.02), (0.5, 0.02), (0.5, 0.98), (0.02, 0.98), (0.02, 0.02)]:
        drag_pointer(page, "Outlines on", corner)
    expect(page.get_by_role("button", name="Remove 1 left wing")).to_be_visible()
    (second_page := page.context.new_page()).goto(f"{server_url}#atlas")
    drag_pointer(second_page, "Landmarks on the atlas", (0.25, 0.35))
    drag_pointer(second_page, "Landmarks on the atlas", (0.25, 0.35))
    expect(second_page.get_by_role("button", name="Remove landmark 1")).to_be_visible()
    second_page.close()
    page.get_by_role("application", name="Landmarks on the atlas").focus()
    page.keyboard.press("Space")
    expect(page.get_by_role("button", name="Remove landmark 2")).to_be_visible()
    run_job(page, "Find them on every photograph")
    expect(page.get_by_role("application", name="on m00.png").locator("circle")).to_have_count(2)
    for row in pd.read_csv(download_file(page, "landmarks.csv"))[4:].itertuples():
        true_mask = true_masks[row.file]
        assert true_mask[int(row.y1), int(row.x1)] and row.x1 < row.x2 - 15
        assert row.x2 == pytest.approx(np.nonzero(true_mask)[1].mean(), abs=3)
    assert_passes_axe(page)


def test_marks_palette_and_trait_table(page, server_url, image_directory, true_masks, console):
    page.goto(f"{server_url}#traits")
    click_button(page, "Outline marks")
    page.get_by_label("Kind of mark").fill("=spot")
    drag_pointer(page, "Outlines on", (0.25, 0.2), (0.5, 0.2), (0.5, 0.6), (0.25, 0.6))
    expect(page.get_by_role("alert")).to_contain_text("must start with a letter")
    assert "422" in console.pop()
    page.get_by_label("Kind of mark").fill("spot")
    click_button(page, "Finish the outline")
    expect(page.locator("code")).to_contain_text("--marks=eyespot-study/marks.json")
    annotation = find_masks(image_directory / "eyespot-study" / "marks.json", [*true_masks])[0][
        "m00.png"
    ]
    ((name, region_mask),) = annotation.rasterise_shapes(
        Photo.from_path(image_directory / "m00.png")
    )
    assert name == "spot" and region_mask[23:65, 41:79].all() and region_mask.mean() < 0.11
    # Remove the mark, because mark training takes minutes and is tested separately.
    click_button(page, "Remove 1 spot")
    click_button(page, "Pick colours")
    page.get_by_role("combobox", name="Photograph").select_option("m05.png")
    for name, point in [("red", (0.36, 0.39)), ("brown", (0.27, 0.31))]:
        page.get_by_label("Name of the colour").fill(name)
        drag_pointer(page, "Colours of", point)
        expect(page.get_by_role("button", name=f"Remove {name}")).to_be_visible()
    run_job(page, "Measure every photograph")
    traits = pd.read_csv(download_file(page, "Download the table of traits"), index_col="file")
    card_free_files = [*true_masks][4:]
    np.testing.assert_allclose(
        traits.area_px[card_free_files],
        [true_masks[file].sum() for file in card_free_files],
        rtol=0.1,
    )
    rgb = (
        Photo.from_path(image_directory / "m05.png")
        .decode_rgba()[true_masks["m05.png"]]
        .astype(int)
    )
    red_share = (rgb[:, 0] > rgb[:, 1] + 100).mean()
    assert traits.red_share["m05.png"] == pytest.approx(red_share, abs=0.04) and red_share > 0.05
    np.testing.assert_allclose(
        (traits["left wing_area_px"] / traits.area_px)[card_free_files], 0.5, atol=0.05
    )
    assert_passes_axe(page)


def test_results_step_compares_groups_and_exports_files(page, server_url):
    page.goto(f"{server_url}#results")
    page.get_by_label("Compare by").select_option("<b>side</b>")
    run_job(page, "Compare")
    expect(page.locator(".verdict")).to_contain_text("<b>side</b>")
    change_options = page.get_by_role("combobox", name="Change").locator("option")
    expect(change_options).to_have_text(["the codes of one level", "red_share", "brown_share"])
    run_job(page, "Generate stimuli")
    with zipfile.ZipFile(download_file(page, "stimuli.zip")) as archive:
        assert Image.open(archive.open("stimuli/sheet.png")).width > 100
    page.get_by_text("Figures", exact=True).click()
    assert b"<svg" in download_file(page, re.compile(r"\.svg$")).read_bytes()
    lines = download_file(page, "commands.txt").read_text().splitlines()
    subcommands = [shlex.split(line)[1] for line in lines]
    assert subcommands == ["fit", "landmarks", "measure", "report", "render"]
    assert_passes_axe(page)
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Open the whole report").click()
    expect(popup.value.get_by_role("heading", name="Verdict")).to_be_visible()


@pytest.mark.parametrize("step", ["photographs", "cutouts", "fit", "atlas", "traits", "results"])
def test_mobile_layout_has_no_overflow_or_small_targets(page, server_url, step):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{server_url}#{step}")
    expect(page.locator("section").last).to_be_visible()
    expect(page.locator("main > .stack .waiting")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    heights = page.locator("button:visible, select:visible, nav a").evaluate_all(
        "elements => elements.map(element => element.offsetHeight)"
    )
    assert min(heights) >= 43
