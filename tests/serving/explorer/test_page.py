"""End-to-end explorer tests in Chromium."""

import csv
import re
from base64 import b64decode
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from playwright.sync_api import expect

from browser_helpers import assert_passes_axe, drop_files
from catalog.images.codec import Photo, encode_image, resize_image
from catalog.images.pixels import composite_uint8_on_white, float_to_uint8
from catalog.runtime.progress import NullProgress
from serving.explorer.layout import MAX_COORDINATE, compute_layout
from serving.explorer.separation import build_separation_response
from studies.stimuli.code_table import read_codes
from studies.stimuli.series import edit_between

MAP_MARGIN_PIXELS = 40
HAS_FRAME_COLOUR_SCRIPT = """colour => {
    const canvas = document.querySelector("canvas");
    const { data } = canvas.getContext("2d").getImageData(0, canvas.height / 2, canvas.width, 1);
    const getColour = (_, x) => `rgb(${data.slice(4 * x, 4 * x + 3).join(", ")})`;
    const rowColours = Array.from({ length: canvas.width }, getColour);
    return rowColours.filter(pixelColour => pixelColour === colour).length >= 4;
}"""


@pytest.fixture(scope="module")
def moth_model(create_model_variant):
    return create_model_variant()


@pytest.fixture(scope="module")
def server_url(serve_model, moth_model):
    return serve_model(moth_model)


@pytest.fixture(scope="module")
def z2_layout(moth_model):
    layout_bytes = b64decode(compute_layout(moth_model, "z2").places)
    return np.frombuffer(layout_bytes, "<u2").reshape(-1, 2) / MAX_COORDINATE


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def wait_until_idle(page):
    expect(page.locator(".waiting:visible, [aria-busy=true]")).to_have_count(0)


def get_url_field(page, field):
    """Wait until the URL fragment contains `field`, and return its values."""
    expect(page).to_have_url(re.compile(f"[#&]{field}="))
    return parse_qs(urlsplit(page.url).fragment)[field]


def to_screen_coordinates(page, points):
    box = page.locator("canvas").bounding_box()
    size = np.array([box["width"], box["height"]]) - 2 * MAP_MARGIN_PIXELS
    return np.array([box["x"], box["y"]]) + MAP_MARGIN_PIXELS + np.asarray(points) * size


def read_map_pixel(page, point):
    x, y = to_screen_coordinates(page, point)
    screenshot = page.screenshot(clip={"x": round(x), "y": round(y), "width": 1, "height": 1})
    return Photo.from_bytes(screenshot, "screenshot").decode_rgba()[0, 0, :3].astype(int)


def download_file(page, button):
    with page.expect_download() as download:
        click_button(page, button)
    return download.value.path()


def drag_lasso(page, corners):
    click_button(page, "Lasso")
    first_corner, *other_corners = to_screen_coordinates(page, corners)
    page.mouse.move(*first_corner)
    page.mouse.down()
    for corner in other_corners:
        page.mouse.move(*corner)
    page.mouse.up()


def export_selected_ids(page):
    with download_file(page, "Export CSV").open(encoding="utf-8") as file:
        return [row["id"] for row in csv.DictReader(file)]


def assert_accessible(page):
    wait_until_idle(page)
    assert_passes_axe(page)


def assert_png_matches_codes(png, model, codes, atol=0.005):
    pixels = Photo.from_bytes(png, "generated").decode_rgba()[..., :3]
    np.testing.assert_allclose(pixels / 255, model.decode(codes)[0], atol=atol)


def assert_image_matches_codes(image, model, codes):
    assert_png_matches_codes(b64decode(image.get_attribute("src").split(",")[1]), model, codes)


def get_hit_files(container):
    return container.locator(".hit img").evaluate_all("images => images.map(image => image.alt)")


def test_map_supports_colour_filter_lasso_and_url_sharing(page, server_url, moth_model, z2_layout):
    requests, items = [], moth_model.collection.items
    page.on("request", lambda request: requests.append(request.url))
    assert "default-src 'none'" in page.goto(server_url).headers["content-security-policy"]
    expect(page.get_by_text("Choose a specimen")).to_be_visible()
    click_button(page, "Thumbnails")
    click_button(page, "z2 fine")
    wait_until_idle(page)
    colours = np.array(items.columns["colour"].to_pylist())
    distances = np.sort(np.linalg.norm(z2_layout - z2_layout[:, None], axis=-1))[:, 1]
    isolated_red_point = z2_layout[np.where(colours == "red", distances, 0).argmax()]
    assert np.diff(read_map_pixel(page, isolated_red_point))[0] < -100
    page.get_by_role("button", name="blue").click()
    page.get_by_role("button", name="green").click()
    page.get_by_label("Colour by").select_option("spots")
    page.get_by_role("button", name="<b>spotted</b>").click()
    filter_mask = np.isin(colours, ["blue", "green"])
    filter_mask &= np.equal(items.columns["spots"].to_pylist(), "<b>spotted</b>")
    expect(page.locator("#group")).to_have_text(f"{filter_mask.sum()} of 160 specimens")
    assert read_map_pixel(page, isolated_red_point).min() > 200

    # The layout depends on library versions, so use the orientation that excludes the most points.
    concave = np.array([(0.02, 0.03), (0.97, 0.1), (0.5, 0.45), (0.9, 0.97), (0.05, 0.9)])
    orientations = [concave, 1 - concave, concave[:, ::-1], 1 - concave[:, ::-1]]
    counts = [
        Polygon(shape).contains_points(z2_layout[filter_mask]).sum() for shape in orientations
    ]
    corners = orientations[np.argmin([count or np.inf for count in counts])].tolist()
    drag_lasso(page, corners)
    selected_rows = np.flatnonzero(filter_mask & Polygon(corners).contains_points(z2_layout))
    assert 0 < len(selected_rows) < filter_mask.sum()
    assert export_selected_ids(page) == [moth_model.collection.ids[row] for row in selected_rows]
    assert_accessible(page)

    click_button(page, "z4 coarsest")
    page.mouse.move(*to_screen_coordinates(page, (0.3, 0.6)))
    page.mouse.wheel(0, -400)
    x, y, zoom = map(float, get_url_field(page, "at")[0].split("_"))
    assert (x, y) == pytest.approx((0.3 + 0.2 / zoom, 0.6 - 0.1 / zoom), abs=0.005)
    wait_until_idle(page)
    page.mouse.move(0, 0)
    before = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    second_page = page.context.new_page()
    second_page.goto(page.url)
    expect(second_page.locator("#group")).to_contain_text(f"{len(selected_rows)} in the group")
    assert second_page.locator("canvas").screenshot()
    assert second_page.locator("canvas").evaluate("canvas => canvas.toDataURL()") == before
    assert all(url.startswith((server_url, "blob:")) for url in requests)


def test_lasso_selection_and_history_navigation(page, server_url, moth_model, z2_layout):
    initial_url = f"{server_url}#space=z2&dots=1"
    page.goto(initial_url)
    wait_until_idle(page)
    group_status, colour_select = page.locator("#group"), page.get_by_label("Colour by")
    # A 25-pointed star, traced twice.
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    star = 0.5 + np.resize([0.5, 0.15], 50)[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    drag_lasso(page, [*star, *star])
    selected_rows = np.flatnonzero(Polygon(star).contains_points(z2_layout))
    assert len(selected_rows) > 20
    assert export_selected_ids(page) == [moth_model.collection.ids[row] for row in selected_rows]
    colour_select.select_option("band")
    click_button(page, "Clear")
    expect(group_status).to_have_text("160 specimens")
    page.go_back()
    expect(group_status).to_contain_text(f"{len(selected_rows)} in the group")
    page.go_back()
    expect(colour_select).to_have_value("colour")
    page.go_back()
    expect(group_status).to_have_text("160 specimens")
    assert page.url == initial_url


def test_specimen_search_counts_selects_and_highlights_matches(
    page, server_url, moth_model, z2_layout
):
    page.goto(f"{server_url}#space=z2&at=0_0_50")
    collection, search_box = moth_model.collection, page.get_by_label("Find a specimen")
    separation = build_separation_response(moth_model, "colour")
    expect(page.locator("#separation")).to_contain_text(f"z3\xa0{separation.scores['z3']:.0%}")
    assert re.findall(r"z\d", page.locator("#separation strong").inner_text()) == separation.best
    search_box.fill("no such moth")
    expect(page.locator("header output")).to_have_text("0 matches")
    search_box.fill("MOTH002")
    expect(page.locator("header output")).to_have_text("10 matches")
    for row in (20, 21):
        search_box.press("Enter")
        expect(page.locator("#specimen h2")).to_have_text(collection.items.files[row])
    expect(page.locator("header output")).to_have_text("2 of 10")
    wait_until_idle(page)
    centre_text = "_".join(
        f"{round(coordinate, 6):g}" for coordinate in z2_layout[21].astype(np.float32).tolist()
    )
    expect(page).to_have_url(re.compile(f"at={centre_text}_50"))
    swatch = page.get_by_role("button", name=collection.get_row_values(21)["colour"]).locator(
        ".swatch"
    )
    page.wait_for_function(
        HAS_FRAME_COLOUR_SCRIPT, arg=swatch.evaluate("swatch => swatch.style.background")
    )


def test_click_opens_specimen_and_escapes_html(page, server_url, moth_model, z2_layout):
    collection, panel = moth_model.collection, page.locator("#specimen")
    with page.expect_response("**/thumbnails"):
        page.goto(f"{server_url}#space=z2")
    click_button(page, "Thumbnails")
    row = collection.items.columns["spots"].to_pylist().index("<b>spotted</b>")
    file, codes = collection.items.files[row], collection.arrays["codes"]
    page.mouse.move(*to_screen_coordinates(page, z2_layout[row]))
    expect(page.locator("#tip")).to_have_text(file)
    page.mouse.click(*to_screen_coordinates(page, z2_layout[row]))
    expect(panel.locator("h2")).to_have_text(file)
    wait_until_idle(page)
    assert_image_matches_codes(panel.get_by_alt_text("Reconstruction"), moth_model, codes[row])
    expect(panel).to_contain_text("spots <b>spotted</b> table")
    rarity = moth_model.typicality(codes, collection.arrays["misfits"])[row, 1]
    displayed_rarity = panel.get_by_label("rarity").get_attribute("value")
    assert float(displayed_rarity) == pytest.approx(rarity, abs=0.01)
    for level in range(4):
        nearest = np.square(codes - codes[row]).sum(-1)[:, level].argsort()[1:5]
        hit_files = get_hit_files(panel.get_by_label(f"Nearest at z{level + 1}"))
        assert hit_files == [collection.items.files[neighbour] for neighbour in nearest]
    assert panel.locator(".hit").all_inner_texts()[-4:] == hit_files
    click_button(page, "Edit")
    panel.locator(".hit").last.click()
    expect(panel.locator("h2")).to_have_text(hit_files[-1])
    wait_until_idle(page)
    assert page.locator("b, img[src=x]").count() == 0
    page.go_back()
    expect(panel.locator("h2")).to_have_text(file)


def test_dropped_files_show_results_or_errors(page, console, server_url, moth_model, paths):
    page.goto(f"{server_url}#tab=edit")
    expect(page.get_by_text("Nothing to edit yet")).to_be_visible()
    moth = Photo.from_path(paths[5]).decode_rgba()
    files = {
        # Only Safari displays TIFF, so the server must supply the preview.
        "<b>mine</b>.tif": encode_image(moth, ".tif"),
        "blank.png": encode_image(np.full_like(moth, 255)),
        "negative.png": encode_image(255 - composite_uint8_on_white(moth)),
        "notes.nef": b"Not a photograph",
    }
    drop_files(page, files)
    panel, alert = page.locator("#specimen"), page.locator("#specimen").get_by_role("alert")
    expect(panel.locator("h2")).to_have_text("<b>mine</b>.tif")
    wait_until_idle(page)
    expect(panel.get_by_alt_text("<b>mine</b>.tif")).to_have_js_property(
        "naturalWidth", moth.shape[1]
    )
    assert_image_matches_codes(
        panel.get_by_alt_text("Reconstruction"), moth_model, moth_model.encode(paths[5])
    )
    hit_files = get_hit_files(panel.get_by_label("Nearest at z3"))
    assert hit_files[0] == moth_model.collection.items.files[5]
    expect(panel.get_by_text("predicted")).to_have_count(3)
    page.get_by_role("group", name="colour").locator(".chip").last.click()
    [requested_label] = get_url_field(page, "with")
    wait_until_idle(page)
    top_hit_row = moth_model.collection.items.files.index(get_hit_files(page.locator("#edit"))[0])
    assert moth_model.collection.get_row_values(top_hit_row)["colour"] in (requested_label, None)
    assert not alert.count()

    click_button(page, "blank.png")
    expect(alert).to_contain_text("No specimen was found in blank.png")
    assert not re.search(r"%|Nearest|Found", page.locator("main").inner_text())
    click_button(page, "negative.png")
    expect(alert).to_contain_text("negative.png is unlike the collection")
    assert "%" not in panel.inner_text()
    assert_accessible(page)
    assert console == []
    click_button(page, "notes.nef")
    expect(alert).to_contain_text("Cannot use notes.nef: it is not a")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)
    page.reload()
    expect(alert).to_contain_text("cannot hold a photograph")
    expect(page.get_by_role("button", name="Try again")).to_have_count(0)
    assert "status of 422" in console.pop()


def test_sliders_and_mixing_update_exported_image(page, server_url, moth_model):
    collection = moth_model.collection
    page.goto(f"{server_url}#tab=draw&item={collection.ids[3]}")
    expect(page.locator(".attribution img")).to_have_count(40)
    image, codes = page.get_by_alt_text("Generated image"), collection.arrays["codes"][3].copy()
    page.get_by_label("Find a partner").fill("moth0012")
    page.keyboard.press("Enter")
    page.get_by_label("Share of z3").fill("1")
    page.get_by_label("Share of z1").fill("0.5")
    codes[2] = collection.arrays["codes"][12, 2]
    codes[0] = (codes[0] + collection.arrays["codes"][12, 0]) / 2
    slider = page.get_by_role("slider", name="z4_0")
    slider.click()
    wait_until_idle(page)
    meanings = moth_model.meanings()
    expect(page.locator(".meaning")).to_have_text([meaning.change for meaning in meanings])
    page.mouse.move(0, 0)
    page.get_by_role("slider", name="z1_1").focus()
    expect(page.locator(".sentence")).to_have_text(str(meanings[1]))
    slider.hover()
    expect(page.locator(".sentence")).to_have_text(str(meanings[30]))
    before = image.get_attribute("src")
    page.mouse.down()
    page.mouse.move(slider.bounding_box()["x"] + 300, slider.bounding_box()["y"], steps=5)
    expect(image).not_to_have_attribute("src", before)
    page.mouse.up()
    codes[3, 0] = float(slider.get_attribute("max"))
    wait_until_idle(page)
    page.get_by_label("Size").select_option(index=0)
    # Colour, alpha and their blend with the background are each rounded.
    assert_png_matches_codes(
        download_file(page, "Save the image").read_bytes(), moth_model, codes, 1.5 / 255
    )
    assert_accessible(page)

    effect_map_url = page.get_by_alt_text("Map of z4_9").get_attribute("src")
    click_button(page, "Evidence for it")
    expect(page.get_by_alt_text("Map of z4_9")).not_to_have_attribute("src", effect_map_url)
    get_url_field(page, "maps")
    page.reload()
    expect(page.locator(".attribution img")).to_have_count(40)
    wait_until_idle(page)
    assert_image_matches_codes(image, moth_model, codes)
    click_button(page, "Reset")
    wait_until_idle(page)
    assert_image_matches_codes(image, moth_model, collection.arrays["codes"][3])
    page.go_back()
    page.get_by_label("Find a specimen").fill("moth0003")
    page.keyboard.press("Enter")
    wait_until_idle(page)
    assert_image_matches_codes(image, moth_model, codes)
    page.locator("#specimen .hit").first.click()
    expect(page.locator(".partner")).to_contain_text("Choose a second specimen")
    expect(page.get_by_label("Share of z3")).to_have_value("0")


def test_label_chips_generate_edit_and_search(page, server_url, moth_model):
    collection, tab = moth_model.collection, page.locator("#edit")
    records = collection.items.columns.to_pylist()
    row = next(
        index
        for index, record in enumerate(records)
        if (record["colour"], record["band"]) == ("red", "banded")
    )
    page.goto(f"{server_url}#tab=edit&item={collection.ids[row]}")
    for label in ("green", "blue", "red", "banded"):
        click_button(page, label)
    expect(tab).to_contain_text("red → blue, banded → unbanded")
    wait_until_idle(page)
    codes = edit_between(moth_model, "red", "blue")(collection.arrays["codes"][row])
    codes = edit_between(moth_model, "banded", "unbanded")(codes)
    assert_image_matches_codes(tab.get_by_alt_text("Generated edit"), moth_model, codes)
    hit_records = [records[collection.items.files.index(name)] for name in get_hit_files(tab)[:5]]
    assert {(record["colour"], record["band"]) for record in hit_records} == {("blue", "unbanded")}
    assert get_url_field(page, "without") == ["red", "banded"]
    assert get_url_field(page, "with") == ["blue"]

    page.get_by_label("Background").select_option("clear")
    expected_rgba = float_to_uint8(moth_model.decode(codes, alpha=True)[0])
    height = round(1024 * expected_rgba.shape[0] / expected_rgba.shape[1])
    exported_rgba = Photo.from_path(download_file(page, "Save the image")).decode_rgba()
    np.testing.assert_allclose(
        composite_uint8_on_white(exported_rgba),
        composite_uint8_on_white(resize_image(expected_rgba, height, 1024)),
        atol=2,
    )
    assert exported_rgba[0, 0, 3] < 50
    table_path = download_file(page, "Save the codes")
    table_path = table_path.rename(table_path.with_suffix(".csv"))
    np.testing.assert_allclose(
        read_codes(table_path, NullProgress())[0][0], codes.reshape(4, 10), atol=1e-3
    )


def test_unknown_url_fields_are_reported_and_ignored(page, server_url, moth_model):
    invalid_fields = "with=mauve&with=blue&colour=size&space=z9&lassoed=z9&lasso=0_0_1_0_1_1"
    page.goto(f"{server_url}#tab=edit&item={moth_model.collection.ids[0]}&{invalid_fields}")
    expect(page.get_by_role("alert")).to_contain_text(
        "no level “z9” and no colouring “size” and no label “mauve”"
    )
    expect(page.locator("#edit .hit")).to_have_count(12)
    expect(page.locator("#edit [aria-pressed=true]")).to_have_text(["blue"])
    click_button(page, "Map")
    expect(page.locator("#group")).to_have_text("160 specimens")


def test_mobile_layout_shows_results_and_has_large_targets(page, console, server_url, paths):
    def find_small_targets():
        wait_until_idle(page)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page.locator(":is(button, select, input, summary):visible").evaluate_all(
            """targets => targets
                .filter(target => Math.min(target.offsetWidth, target.offsetHeight) < 44)
                .map(target => target.outerHTML)"""
        )

    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(server_url)
    panel = page.locator("#specimen")
    with page.expect_file_chooser() as chooser:
        click_button(page, "Photo")
    assert chooser.value.element.get_attribute("accept") is None
    chooser.value.set_files(paths[4].with_name("moth0004b.png"))
    expect(panel.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert "status of 422" in console.pop()
    for tab, path in zip(("Map", "Generate", "Edit"), paths, strict=False):
        click_button(page, tab)
        page.locator("[type=file]").set_input_files(path)
        expect(panel.locator("h2")).to_have_text(path.name)
        assert find_small_targets() == []
        expect(panel.get_by_alt_text("Reconstruction")).to_be_in_viewport(ratio=1)
    assert_accessible(page)


def test_keyboard_navigation_in_narrow_viewport(page, server_url, moth_model, z2_layout):
    def focus_with_keyboard(target, key="Tab"):
        for _ in range(60):
            if target.evaluate("target => target === document.activeElement"):
                return
            page.keyboard.press(key)
        pytest.fail(f"Tab never reaches {target}.")

    def fits_viewport():
        wait_until_idle(page)
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{server_url}#space=z2&dots=1")
    expect(page.locator("#group")).to_have_text("160 specimens")
    focus_with_keyboard(page.locator("canvas"))
    for key in ("+", "+", "ArrowRight", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    *centre, zoom = map(float, get_url_field(page, "at")[0].split("_"))
    assert centre[0] > 0.5 > centre[1] and zoom > 2
    distances = np.linalg.norm(
        to_screen_coordinates(page, z2_layout) - to_screen_coordinates(page, centre), axis=1
    )
    assert get_url_field(page, "item") == [moth_model.collection.ids[distances.argmin()]]
    focus_with_keyboard(page.get_by_role("button", name="Group all in view"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Export CSV")).to_be_enabled()
    assert fits_viewport()
    for name, control, key, field in [
        ("Generate", page.get_by_role("slider", name="z1_0"), "ArrowRight", "set"),
        ("Edit", page.locator("#edit .chip").first, "Space", "without"),
    ]:
        focus_with_keyboard(page.get_by_role("button", name=name, exact=True), "Shift+Tab")
        page.keyboard.press("Enter")
        focus_with_keyboard(control)
        page.keyboard.press(key)
        assert get_url_field(page, field) and fits_viewport()


def test_token_is_prompted_and_never_in_urls(page, console, serve_model, moth_model):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{serve_model(moth_model, 'sesame')}#tab=edit&item={moth_model.collection.ids[0]}")
    page.get_by_label("Token").fill("barley")
    click_button(page, "Open")
    expect(page.get_by_text("refused that token")).to_be_visible()
    page.get_by_label("Token").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.locator("#edit .hit img[src]")).to_have_count(12)
    page.reload()
    expect(page.locator("#edit .hit img[src]")).to_have_count(12)
    assert not any("sesame" in url for url in [page.url, *requests])
    assert ["status of 401" in message for message in console] == [True, True]
    console.clear()


def test_loading_and_error_states_allow_retry(page, console, server_url):
    pending_routes = []
    page.route("**/places?*", lambda route: pending_routes.append(route))
    page.goto(f"{server_url}#space=z2&only=colour%3Dmauve&at=x_1&lasso=1&tab=nowhere")
    expect(page.get_by_role("alert")).to_contain_text("has no colour=mauve")
    click_button(page, "colour=mauve ×")
    expect(page.get_by_text("Computing the map layout")).to_be_visible()
    pending_routes[0].fulfill(status=500, json={"error": "The disk is full."})
    expect(page.get_by_role("alert")).to_contain_text("The disk is full.")
    page.unroute("**/places?*")
    click_button(page, "Try again")
    expect(page.locator("#group")).to_have_text("160 specimens")
    assert "status of 500" in console.pop()


def test_model_replacement_prompts_reload(page, serve_model, create_model_variant, monkeypatch):
    served_model = create_model_variant()
    page.goto(serve_model(served_model))
    expect(page.locator("#group")).to_have_text("160 specimens")
    monkeypatch.setattr(served_model, "version", "another")
    click_button(page, "Random")
    expect(page.get_by_role("alert").first).to_contain_text("has a new model")
    page.get_by_role("button", name="Reload").first.click()
    expect(page.locator("#specimen .hit")).to_have_count(16)


def test_unsupported_features_are_hidden(page, serve_model, create_model_variant, paths):
    panel = page.locator("#specimen")
    page.goto(serve_model(create_model_variant(ladder=False)))
    page.locator("[type=file]").set_input_files(paths[0])
    expect(panel.locator(".hit")).to_have_count(12)
    expect(page.locator("#group")).to_have_text("160 specimens")
    expect(page.locator("nav button")).to_have_text(["Map", "Edit"])
    click_button(page, "Edit")
    expect(page.locator("#edit .hit")).to_have_count(12)
    assert not re.search("z1|[Rr]arity|[Gg]enerated", page.locator("body").text_content())

    page.goto(serve_model(create_model_variant(labels=False)))
    click_button(page, "Random")
    expect(panel.locator(".hit")).to_have_count(16)
    expect(page.locator("#group")).to_have_text("160 specimens")
    expect(page.locator("nav button")).to_have_text(["Map", "Generate"])
    assert not re.search("Labels|templates|table", page.locator("body").inner_text())
