"""Read the Items of a collection in format 1.

items.parquet       file, group and split, one row per image
columns.parquet     the label table's columns, if any
labels.json         {"columns": [{"name", "labels", "exclusive"}]}
labels.safetensors  `indptr` and `indices` of the labels present (CSR), and `answered`
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
from scipy import sparse

from catalog.labels.items import SPLITS, Items, SplitArray
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.labels.strings import StringArray


def load_format1_items(directory: Path) -> Items:
    """Load the items of the format 1 collection in `directory`."""
    item_table = _read_parquet(directory / "items.parquet")
    column_records = json.loads((directory / "labels.json").read_bytes())["columns"]
    columns = tuple(LabelColumn(**column) for column in column_records)
    arrays = safetensors.numpy.load((directory / "labels.safetensors").read_bytes())
    present = sparse.csr_array(
        (np.ones(len(arrays["indices"]), bool), arrays["indices"], arrays["indptr"]),
        shape=(item_table.num_rows, sum(len(column.labels) for column in columns)),
    )
    return Items(
        files=StringArray(item_table["file"]),
        labels=LabelMatrix(columns, present, arrays["answered"]),
        columns=_read_parquet(directory / "columns.parquet"),
        groups=item_table["group"].to_numpy().copy(),
        split=SplitArray(pc.index_in(item_table["split"], pa.array(SPLITS)).to_numpy()),
    )


def _read_parquet(path: Path) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(path.read_bytes())).read()
