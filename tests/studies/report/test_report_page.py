"""Tests of the report page's mobile layout, print layout and accessibility."""

import re
from xml.etree import ElementTree

import pytest

from browser_helpers import assert_passes_axe

PHONE_VIEWPORT, PRINT_VIEWPORT = {"width": 390, "height": 800}, {"width": 718, "height": 1000}
FIND_ILLEGIBLE_CELLS = """cells => cells.filter(cell => {
    const text = document.createRange();
    text.selectNodeContents(cell);
    const lines = [...text.getClientRects()];
    const pageRight = document.body.getBoundingClientRect().right;
    const isClipped = lines.some(line => line.right > pageRight + 1);
    const isNumber = cell.classList.contains('number');
    return isClipped || lines.length > (isNumber ? 1 : 1 + Math.ceil(cell.textContent.length / 8));
}).map(cell => cell.textContent)"""


@pytest.fixture
def page(browser, run):
    page = browser.new_page()
    page.goto((run / "report" / "index.html").as_uri())
    yield page
    page.close()


def test_cells_and_figures_are_legible_on_phone(page, run):
    page.set_viewport_size(PHONE_VIEWPORT)
    for summary in page.locator("details:not([open]) summary:visible").element_handles():
        summary.click()
    assert page.locator("#settings-of-the-fit td").first.is_visible()
    assert page.locator("td:visible", has_text="≤ 0.004").count() > 0
    assert page.locator("td:visible").evaluate_all(FIND_ILLEGIBLE_CELLS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    widths = page.locator("figure:visible img").evaluate_all(
        "images => images.map(image => [image.closest('figure').id, image.width])"
    )
    font_sizes = []
    for name, width in widths:
        svg = ElementTree.parse(run / "report" / "figures" / f"{name}.svg").getroot()
        scale = width / float(svg.get("viewBox").split()[2])
        styles = (text.get("style") for text in svg.iterfind(".//{*}text"))
        font_sizes += [scale * float(re.search(r"([\d.]+)px", style)[1]) for style in styles]
    assert len(widths) > 10 and min(font_sizes) >= 10


def test_print_layout_includes_every_row_unclipped(page):
    assert not page.locator("#settings-of-the-fit td").first.is_visible()
    row_count = page.locator("tbody tr").count()
    # A tagged PDF has one /TR structure element per rendered row.
    printed_count = len(re.findall(rb"/S /TR\b", page.pdf(format="A4", tagged=True)))
    page.set_viewport_size(PRINT_VIEWPORT)
    page.emulate_media(media="print")
    assert printed_count - page.locator("thead:visible").count() == row_count > 300
    assert page.locator("td:visible").evaluate_all(FIND_ILLEGIBLE_CELLS) == []


@pytest.mark.parametrize(
    "size", [PHONE_VIEWPORT, {"width": 1280, "height": 800}], ids=["phone", "desktop"]
)
def test_page_passes_axe(page, size):
    page.set_viewport_size(size)
    assert_passes_axe(page)
