"""Export the vectors of one space to Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq

from catalog.runtime.atomic import write_atomically
from catalog.runtime.csv_writer import disambiguate_column_names
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from catalog.runtime.urls import PathOrUrl, is_url, normalise_location, redact_urls
from index.vectors import LADDER_SPACES, get_space_vectors
from serving.collection.collection import Collection

MAX_VALUES_PER_CHUNK = 2**22


def export_vectors(
    collection: Collection, space: str, destination: PathOrUrl, model_version: str
) -> None:
    """Write one row per item: its file, id, vector in `space` and label table columns.

    `space` and `model_version` are stored as metadata. Raise UserError if `destination` is a URL
    or a directory.
    """
    location = normalise_location(destination)
    if is_url(location) or (output_path := expand_user(destination)).is_dir():
        raise UserError(f"The export path must be a local file, not {redact_urls(location)}.")
    array_name, selection = "codes" if space in LADDER_SPACES else space, collection.live_selection
    chunk_rows = MAX_VALUES_PER_CHUNK // max(64, selection[:1].gather_array(array_name).size)

    def build_chunk(start: int) -> pa.Table:
        chunk = selection[start : start + chunk_rows]
        items = collection.load_items(chunk)
        vectors = get_space_vectors(space, {array_name: chunk.gather_array(array_name)})
        columns = {
            "file": items.files.arrow,
            "id": chunk.gather_entries()["id"],
            "vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
        }
        names = disambiguate_column_names(items.columns.column_names, columns)
        columns |= dict(zip(names, items.columns.columns, strict=True))
        return pa.table(columns, metadata={"space": space, "model": model_version})

    first_chunk = build_chunk(0)
    with (
        write_atomically(output_path) as path,
        pq.ParquetWriter(path, first_chunk.schema) as writer,
    ):
        writer.write_table(first_chunk)
        for start in range(chunk_rows, len(selection), chunk_rows):
            writer.write_table(build_chunk(start))
