"""Time the explorer's map at 100,000 items, in Chromium against the `eyespot serve` server.

    python -m benchmarks.speed.explorer runs/demo [--short]

Each item is one of the run's items with noise added to its codes. The rendering baseline draws one
canvas path per point. The layout baseline is the first two principal components.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
from playwright.sync_api import Page, sync_playwright
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from benchmarks.harness.results import write_results
from cluster.endpoint import start_server
from serving.collection.item_data import ItemSelection
from serving.collection.versions import COLLECTION_DIRECTORY, write_version
from serving.model.model import Model

ITEM_COUNT, SHORT_COUNT, NOISE_SCALE, SAMPLE_SIZE, FRAME_COUNT = 100_000, 3000, 0.3, 3000, 120
WAIT_FOR_TEXT_SCRIPT = """async (text) => {
    const frame = () => new Promise(requestAnimationFrame);
    while (!document.querySelector("main")?.innerText.includes(text)) await frame();
    await frame();
    await frame();
}"""
PAN_SCRIPT = """async ([frames, paths]) => {
    const canvas = document.querySelector("canvas");
    const context = canvas.getContext("2d");
    const times = [];
    for (let frame = 0; frame <= frames; frame++) {
        const key = frame % 8 < 4 ? "ArrowLeft" : "ArrowRight";
        if (!paths) canvas.dispatchEvent(new KeyboardEvent("keydown", { key }));
        for (let dot = 0; dot < paths; dot++) {
            context.fillStyle = dot % 2 ? "red" : "blue";
            context.beginPath();
            context.arc(Math.random() * canvas.width, Math.random() * canvas.height, 1, 0, 7);
            context.fill();
        }
        await new Promise(requestAnimationFrame);
        times.push(performance.now());
    }
    return times;
}"""
POSITIONS_SCRIPT = """async () => {
    const { fetchPositions } = await import("./static/collection.js");
    return [...(await fetchPositions("ladder"))];
}"""


def write_enlarged_model(model: Model, count: int, directory: Path) -> np.ndarray:
    """Write a copy of the model with a larger collection, and return its (count, 40) codes."""
    rng, collection = np.random.default_rng(0), model.collection
    item_data, parts = collection.segments[0].item_data, []
    for start in range(0, count, len(collection)):
        ids = pa.array(f"{start + row:016x}" for row in range(len(collection)))
        codes = item_data.arrays["codes"]
        arrays = {name: item_data.arrays[name] for name in ("misfits", "probabilities")}
        arrays["codes"] = codes + NOISE_SCALE * codes.std(0) * rng.standard_normal(codes.shape)
        copy = replace(item_data, entries=item_data.entries.set_column(0, "id", ids), arrays=arrays)
        parts.append((copy, np.arange(min(len(collection), count - start))))
    items = collection.items.take(np.concatenate([rows for _, rows in parts]))
    items = replace(items, files=[f"specimen{row:06}.png" for row in range(count)])
    shutil.copytree(model.directory, directory)
    write_version(
        directory / COLLECTION_DIRECTORY,
        collection.version + 1,
        items,
        ItemSelection.from_sources(parts),
    )
    return np.concatenate([copy.arrays["codes"][rows] for copy, rows in parts]).reshape(count, -1)


def time_until_text(page: Page, text: str, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    page.evaluate(WAIT_FOR_TEXT_SCRIPT, text)
    return time.perf_counter() - started


def measure_decode_latencies(url: str, should_continue: Callable[[int], bool]) -> list[float]:
    """Return the seconds of each decode request, sent 50 ms apart while `should_continue`."""
    times: list[float] = []
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        while should_continue(len(times)):
            response = client.post("/v1/decode", json={"codes": np.zeros((1, 4, 10)).tolist()})
            times.append(response.raise_for_status().elapsed.total_seconds())
            time.sleep(0.05)
    return times


def get_percentile_rows(measure: str, seconds: list[float] | np.ndarray) -> list[tuple[str, float]]:
    return [(f"{measure}, p{p} ms", 1000 * np.percentile(seconds, p)) for p in (50, 99)]


def measure_page(page: Page, url: str, codes: np.ndarray) -> list[tuple[str, float]]:
    count, rendered = len(codes), []
    rows = get_percentile_rows(
        "decode when idle", measure_decode_latencies(url, lambda count: count < 40)
    )
    with ThreadPoolExecutor(1) as pool:
        latency_future = pool.submit(measure_decode_latencies, url, lambda _: not rendered)
        try:
            first_draw_seconds = time_until_text(
                page, f"{count:,} specimens", lambda: page.goto(url)
            )
        finally:
            rendered.append(True)
    rows += [
        *get_percentile_rows("decode during the layout", latency_future.result()),
        ("first draw, s", first_draw_seconds),
    ]
    rows.append(("later draw, s", time_until_text(page, f"{count:,} specimens", page.reload)))

    page.wait_for_load_state("networkidle")
    rows += get_percentile_rows(
        "frame while panning", np.diff(page.evaluate(PAN_SCRIPT, [FRAME_COUNT, 0])) / 1000
    )
    baseline_seconds = np.diff(page.evaluate(PAN_SCRIPT, [FRAME_COUNT // 10, count])) / 1000
    rows += get_percentile_rows("baseline: frame with a path a dot", baseline_seconds)

    page.get_by_role("button", name="Show all").click()
    page.get_by_role("button", name="Lasso").click()
    angles = np.linspace(0, 2 * np.pi, 60)
    polygon = np.column_stack([480 + 330 * np.cos(angles), 440 + 250 * np.sin(angles)])
    page.mouse.move(*polygon[0])
    page.mouse.down()
    for vertex in polygon:
        page.mouse.move(*vertex)
    rows.append(("lasso, ms", 1000 * time_until_text(page, "in the group", page.mouse.up)))
    size = page.locator("#group strong").inner_text().split()[0].replace(",", "")
    started = time.perf_counter()
    with page.expect_download(timeout=120_000):
        page.get_by_role("button", name="Export CSV").click()
    rows += [("items in the lasso", int(size)), ("their CSV, s", time.perf_counter() - started)]

    started = time.perf_counter()
    page.get_by_label("Colour by").select_option("rarity (model)")
    page.locator(".ramp").wait_for(timeout=300_000)
    rows.append(("first colouring by rarity, s", time.perf_counter() - started))

    sample = np.random.default_rng(1).permutation(count)[:SAMPLE_SIZE]
    layouts = {
        "trustworthiness": np.reshape(page.evaluate(POSITIONS_SCRIPT), (-1, 2)),
        "baseline: trustworthiness of PCA": PCA(2).fit_transform(codes),
    }
    return rows + [
        (name, trustworthiness(codes[sample], xy[sample])) for name, xy in layouts.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--short", action="store_true", help=f"only {SHORT_COUNT:,} items")
    arguments = parser.parse_args()
    count = SHORT_COUNT if arguments.short else ITEM_COUNT
    with tempfile.TemporaryDirectory() as temp_directory:
        codes = write_enlarged_model(
            Model(arguments.run), count, directory := Path(temp_directory, "model")
        )
        with start_server(directory, "127.0.0.1", 0, "") as url, sync_playwright() as playwright:
            flags = ["--disable-background-networking"]
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=flags
            )
            page = browser.new_page(viewport={"width": 1366, "height": 800})
            rows = measure_page(page, url, codes)
    write_results(
        "explorer", [{"items": count, "measure": name, "value": value} for name, value in rows]
    )


if __name__ == "__main__":
    main()
