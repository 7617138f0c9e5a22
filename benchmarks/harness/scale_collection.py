"""Scale a model's collection to any size with synthetic items, and measure search recall."""

import hashlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa

from catalog.images.codec import encode_image
from catalog.labels.items import Items
from catalog.synthetic.demo import write_specimens
from index.templates import l2_normalise
from index.vectors import CODE_SPACES, get_space_vectors
from serving.collection.collection import Collection
from serving.collection.item_data import THUMBNAIL_END_COLUMN, ItemData, ItemSelection
from serving.collection.segments import MAX_SEGMENT_ROWS, write_segments
from serving.collection.versions import (
    COLLECTION_DIRECTORY,
    VersionManifest,
    create_scratch_directory,
    publish_version,
)
from serving.model.model import Model

BLOCK_SIZE, ITEMS_PER_BLEND = 10_000, 3


def blend_items(
    collection: Collection, rows: range, array_names: list[str], scratch_directory: Path
) -> tuple[Items, ItemSelection]:
    """Return one synthetic item for each of `rows`, whose row number is its id.

    An item is the mean plus three centred real items, with weights whose squares sum to 1. That
    preserves the covariance and produces few near-duplicates.
    """
    rng, arrays, count = np.random.default_rng(rows.start), {}, len(rows)
    source_rows = rng.integers(len(collection), size=(count, ITEMS_PER_BLEND))
    weights = l2_normalise(np.abs(rng.standard_normal((count, ITEMS_PER_BLEND), np.float32)))
    for name in array_names:
        array, shape = collection.arrays[name], (count, *collection.arrays[name].shape[1:])
        arrays[name] = np.lib.format.open_memmap(
            scratch_directory / f"{name}.npy", "w+", np.float32, shape
        )
        centred = array - array.mean(0)
        for block in (slice(start, start + BLOCK_SIZE) for start in range(0, count, BLOCK_SIZE)):
            blend = array.mean(0) + np.einsum(
                "nm,nm...->n...", weights[block], centred[source_rows[block]]
            )
            blend = blend.clip(0, 1) if name == "probabilities" else blend
            arrays[name][block] = (
                l2_normalise(blend) if name in ("templates", "features") else blend
            )
    thumbnail = encode_image(np.zeros((8, 8, 3), np.uint8), ".jpg")
    new_columns = {
        "id": [*map(str, rows)],
        THUMBNAIL_END_COLUMN: len(thumbnail) * np.arange(1, count + 1),
        "digest": [hashlib.sha256(b"%d" % row).hexdigest()[:32] for row in rows],
    }
    entries = collection.entries.take(source_rows[:, 0])
    entries = pa.table(
        {name: new_columns.get(name, entries[name]) for name in entries.column_names}
    )
    items = collection.items.take(source_rows[:, 0])
    items = replace(items, files=[f"{row:08}.jpg" for row in rows], groups=np.array(rows))
    item_data = ItemData(entries, np.frombuffer(thumbnail * count, np.uint8), arrays)
    return items, ItemSelection.from_sources([(item_data, np.arange(count))])


def build_scaled_model(
    model: Model,
    item_count: int,
    directory: Path,
    array_names: list[str] | None = None,
    max_segment_rows: int = MAX_SEGMENT_ROWS,
) -> Path:
    """Copy `model` to `directory` with a collection of `item_count` synthetic items.

    The items have the arrays in `array_names`, by default all. Return `directory`.
    """
    collection, segments = model.collection, []
    shutil.copytree(model.directory, directory)
    with create_scratch_directory(directory / COLLECTION_DIRECTORY, ".grown") as temp_directory:
        for start in range(0, item_count, max_segment_rows):
            rows = range(start, min(item_count, start + max_segment_rows))
            items, selection = blend_items(
                collection, rows, array_names or [*collection.arrays], temp_directory
            )
            segments += write_segments(
                temp_directory / str(start), items, selection, np.array(rows)
            )
            del selection  # Release the memory maps of files in temp_directory.
        publish_version(
            directory / COLLECTION_DIRECTORY,
            collection.version + 1,
            segments,
            VersionManifest(serials=item_count),
        )
    return directory


def generate_moth_files(count: int, seed: int) -> list[bytes]:
    """Return `count` encoded images of new moths from the demo's distribution."""
    with tempfile.TemporaryDirectory() as directory:
        image_directory, _ = write_specimens(Path(directory), count, seed=seed, eyespots=True)
        return [path.read_bytes() for path in sorted(image_directory.iterdir())]


def compute_recall(
    collection: Collection, space: str, queries: np.ndarray, result_ids: list[list[str]]
) -> float:
    """Return the fraction of the exact nearest neighbours of `queries` that is in `result_ids`."""
    k, uses_distance = len(result_ids[0]), space in CODE_SPACES
    metric = faiss.METRIC_L2 if uses_distance else faiss.METRIC_INNER_PRODUCT
    heap = faiss.ResultHeap(len(queries), k, keep_max=not uses_distance)
    for segment in collection.segments:
        live_mask = collection.get_live_mask(segment)
        live_rows = np.arange(len(segment)) if live_mask is None else np.flatnonzero(live_mask)
        for rows in (
            live_rows[start : start + 10 * BLOCK_SIZE]
            for start in range(0, len(live_rows), 10 * BLOCK_SIZE)
        ):
            vectors = get_space_vectors(space, segment.item_data.arrays)[rows]
            scores, nearest = faiss.knn(queries, vectors, k, metric)
            heap.add_result(scores, segment.serials[rows][nearest])
    heap.finalize()
    serials = [[collection.get_location(item_id).serial for item_id in ids] for ids in result_ids]
    return float(np.mean([np.isin(*pair) for pair in zip(heap.I, serials, strict=True)]))
