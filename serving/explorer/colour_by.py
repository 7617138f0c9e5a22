"""Provide the labels, measurements and predictions that colour and filter the map."""

import pyarrow as pa
import pyarrow.compute as pc

from catalog.runtime.errors import make_unknown_name_error
from serving.explorer.sample import sample_map_rows
from serving.explorer.schemas import ColourByResponse, encode_base64_array
from serving.model.model import Model
from studies.statistics.variables import Variable, VariableSet

RARITY_VARIABLE, PREDICTED_VARIABLE_FORMAT = "rarity (model)", "{} (predicted)"
MAX_CLASS_COUNT = 200
"""A text column with more distinct values is treated as identifiers, unless trained as labels."""


def list_variable_names(model: Model) -> list[str]:
    """Return the names of the variables that the map can be coloured by."""
    items = model.items_with_traits
    label_columns = items.labels.columns
    classes = [column.name for column in label_columns if column.exclusive]
    tags = [label for column in label_columns if not column.exclusive for label in column.labels]
    unlabelled = [
        name
        for name, values in zip(items.columns.column_names, items.columns.columns, strict=True)
        if name not in [column.name for column in label_columns] and _is_colour_variable(values)
    ]
    rarity = [RARITY_VARIABLE] if model.has_ladder else []
    return list(dict.fromkeys([*classes, *tags, *_list_predictions(model), *unlabelled, *rarity]))


def build_colour_by_response(model: Model, name: str) -> ColourByResponse:
    variable = load_variable(model, name)
    values = encode_base64_array(variable.values, "<f4")
    return ColourByResponse(model=model.version, classes=variable.classes, values=values)


def load_variable(model: Model, name: str) -> Variable:
    """Return variable `name` for the map's rows. Raise UserError if it is unknown."""
    collection, rows = model.collection, sample_map_rows(model.collection)
    if name not in (names := list_variable_names(model)):
        raise make_unknown_name_error("variable", name, names)
    if name == RARITY_VARIABLE:
        codes, misfits = collection.arrays["codes"], collection.arrays.get("misfits")
        scores = model.typicality(codes[rows], None if misfits is None else misfits[rows])
        return Variable(name, scores[:, 1])
    if labels := _list_predictions(model).get(name):
        indices = [*map(model.labels.index, labels)]
        probabilities = collection.arrays["probabilities"][rows[:, None], indices]
        return Variable(name, probabilities.argmax(1), labels)
    return VariableSet([model.items_with_traits]).find_variable(name).select_rows(rows)


def _list_predictions(model: Model) -> dict[str, tuple[str, ...]]:
    """Map the predicted-variable name of each exclusive label column to its labels."""
    columns = (column for column in model.manifest.columns if column.exclusive)
    return {PREDICTED_VARIABLE_FORMAT.format(column.name): column.labels for column in columns}


def _is_colour_variable(values: pa.ChunkedArray) -> bool:
    if values.null_count == len(values):
        return False
    return (
        not pa.types.is_string(values.type) or pc.count_distinct(values).as_py() <= MAX_CLASS_COUNT
    )
