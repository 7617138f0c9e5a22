"""Parse JSON records: one per line, as in Hugging Face's metadata.jsonl, or in an array."""

import json
import re
from typing import Any

from catalog.runtime.errors import UserError, format_list

_WHITESPACE_PATTERN = re.compile(r"\s*")


def parse_json_records(text: str, file_name: str) -> list[dict[str, Any]]:
    """Return the objects in `text`. Raise UserError, citing `file_name`, if it is malformed."""
    decoder, records, end = json.JSONDecoder(object_hook=_drop_geometry), [], 0
    try:
        while (whitespace := _WHITESPACE_PATTERN.match(text, end)) and whitespace.end() < len(text):
            value, end = decoder.raw_decode(text, whitespace.end())
            records += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file_name} is not valid JSON: {error}. Export it again.") from None
    if not all(isinstance(record, dict) for record in records):
        raise UserError(
            f'{file_name} must be COCO, or records like {{"file_name": "a.jpg", "label": "cat"}}.'
        )
    return records


def is_annotation_export(record: dict[str, Any]) -> bool:
    """Return whether `record` is a complete LabelMe or VIA export."""
    children = (value for value in record.values() if isinstance(value, dict))
    is_via = "_via_img_metadata" in record or any("regions" in value for value in children)
    return is_via or {"version", "shapes"} <= record.keys()


def collect_column_names(records: list[dict[str, Any]], warnings: list[str]) -> list[str]:
    """Return the keys of all `records`. Omit keys with nested values, and add a warning."""
    nested = {key for record in records for key, value in record.items() if _is_nested(value)}
    if nested:
        warnings.append(f"Ignored columns that contain records: {format_list(sorted(nested))}.")
    return list(dict.fromkeys(key for record in records for key in record if key not in nested))


def _is_nested(value: object) -> bool:
    elements = value if isinstance(value, list) else ()
    return isinstance(value, dict) or any(isinstance(element, dict | list) for element in elements)


def _drop_geometry(record: dict[str, Any]) -> dict[str, Any]:
    """Remove the geometry of a COCO annotation during parsing, as it is most of the file."""
    for key in ("segmentation", "bbox", "keypoints") if "category_id" in record else ():
        record.pop(key, None)
    return record
