"""The client's batches fit the server's per-request limits."""

import io
import json
from base64 import b64decode, b64encode

from PIL import Image

from catalog.images.codec import Photo
from eyespot.client import batching
from serving.http import schemas
from serving.http.uploads import check_pixel_limit


def test_client_limits_match_server_limits():
    assert batching.MAX_REQUEST_IMAGES == schemas.MAX_IMAGES
    assert batching.MAX_REQUEST_PIXELS == schemas.MAX_REQUEST_PIXELS
    assert batching.MAX_REQUEST_BYTES < schemas.MAX_BODY_BYTES
    assert batching.MAX_REQUEST_VALUES < schemas.MAX_BATCH_VALUES


def test_compressible_images_are_split_at_pixel_limit():
    Image.new("1", (5000, 5000)).save(buffer := io.BytesIO(), "PNG")
    entries = [{"image": b64encode(buffer.getvalue()).decode()}] * 45
    batches = [*batching.split_into_batches(entries)]
    assert [*map(len, batches)] == [20, 20, 5]
    check_pixel_limit([Photo.from_bytes(b64decode(entry["image"]), "a") for entry in batches[0]])


def test_wide_rows_are_split_at_value_limit():
    columns = {f"column{index}": index for index in range(200)}
    entries = [{"id": index, "columns": columns} for index in range(1000)]
    batches = [*batching.split_into_batches(entries, 1000)]
    assert [entry for batch in batches for entry in batch] == entries
    for batch in batches:
        assert json.dumps({"items": batch}).count(",") <= schemas.MAX_BATCH_VALUES


def test_column_values_count_towards_byte_limit(monkeypatch):
    monkeypatch.setattr(batching, "MAX_REQUEST_BYTES", 2500)
    entries = [{"columns": {"note": "x" * length}} for length in (3000, 1000, 1000, 1000)]
    assert [*map(len, batching.split_into_batches(entries))] == [1, 2, 1]


def test_unreadable_images_are_batched_by_count():
    assert [*map(len, batching.split_into_batches([{"image": "AAAA"}] * 65))] == [64, 1]
