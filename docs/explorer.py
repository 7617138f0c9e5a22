"""Take a screenshot of the explorer for the README: python docs/explorer.py runs/demo"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect, sync_playwright

import eyespot
from catalog.labels.items import TEST
from cluster.endpoint import start_server

SELECTED_VALUES = {"colour": "orange", "band": "banded", "spots": "spotted"}


def main(run_directory: Path) -> None:
    collection = eyespot.load(run_directory).collection
    test_rows = collection.items.get_split_rows(TEST)
    row = next(
        row
        for row in test_rows
        if SELECTED_VALUES.items() <= collection.get_row_values(row).items()
    )
    with start_server(run_directory, "127.0.0.1", 0, "") as url, sync_playwright() as playwright:
        flags = ["--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1240, "height": 750})
        page.goto(f"{url}/#space=z4&item={collection.ids[row]}")
        expect(page.locator("#group")).to_contain_text("specimens", timeout=60_000)
        # The map requests thumbnails only after its animation ends.
        page.wait_for_timeout(2000)
        screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    quantised = screenshot.quantize(
        256, Image.Quantize.MEDIANCUT, kmeans=1, dither=Image.Dither.NONE
    )
    quantised.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
