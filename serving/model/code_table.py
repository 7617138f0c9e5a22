"""Define the columns of the code table, and write that table for a model's collection."""

from itertools import starmap
from pathlib import Path

from catalog.codes import CODE_NAMES
from catalog.labels.items import OBJECT_COLUMN
from catalog.runtime.csv_writer import disambiguate_column_names, write_csv
from serving.model.model import Model


def write_collection_codes(model: Model, output_path: Path) -> None:
    """Write the CSV table of `eyespot encode` for the collection, from its stored codes."""
    collection, codes = model.collection, model.collection.arrays["codes"]
    scores = model.typicality(codes, collection.arrays.get("misfits"))
    key_columns, metadata_columns = get_key_columns(model)[1:], get_metadata_columns(model)

    def build_row(row: int, file: str) -> list[object]:
        values = collection.get_row_values(row)
        numbers = [*codes[row].ravel(), *scores[row], *collection.get_row_measures(row)]
        return [file, *map(values.get, key_columns), *numbers, *map(values.get, metadata_columns)]

    rows = starmap(build_row, enumerate(collection.items.files))
    write_csv(output_path, get_code_table_columns(model), rows)


def get_code_table_columns(model: Model) -> list[str]:
    """Return the header: key columns, codes, typicality, measurements and metadata columns."""
    names = [*get_key_columns(model), *CODE_NAMES, "likelihood", "rarity"]
    names += model.manifest.preparation.measurement_names
    return names + disambiguate_column_names(get_metadata_columns(model), names)


def get_key_columns(model: Model) -> list[str]:
    """Return the columns that identify a row, which start every table that `model` outputs."""
    return ["file", OBJECT_COLUMN] if model.preprocessor.calibrator.each_object else ["file"]


def get_metadata_columns(model: Model) -> list[str]:
    """Return the columns of the collection's label table, without the object number."""
    names = model.collection.items.columns.column_names
    return [name for name in names if name not in get_key_columns(model)[1:]]
