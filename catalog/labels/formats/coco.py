"""Convert COCO annotations to rows of a file name, categories and supercategories."""

import json
from typing import Any

from catalog.runtime.errors import UserError


def convert_coco_to_rows(coco: dict[str, Any], file_name: str) -> list[list[str]]:
    """Return a header and one row per image. An image without annotations has empty lists.

    Raise UserError, citing `file_name`, if `coco` is malformed.
    """
    try:
        return _build_rows(coco, file_name)
    except (KeyError, TypeError, AttributeError) as error:
        detail = f" ({error} is missing)" if isinstance(error, KeyError) else ""
        raise UserError(
            f"{file_name} is not in COCO format{detail}. It needs the lists images (id, "
            "file_name), categories (id, name) and annotations (image_id, category_id). "
            "Alternatively, use a CSV table."
        ) from None


def _build_rows(coco: Any, file_name: str) -> list[list[str]]:
    files = _index_by_id(coco["images"], "file_name", file_name)
    names = _index_by_id(coco["categories"], "name", file_name)
    records = {_normalise_id(record["id"]): record for record in coco["categories"]}
    image_categories: dict[str, set[str]] = {image_id: set() for image_id in files}
    for annotation in coco["annotations"]:
        image_id = _normalise_id(annotation["image_id"])
        category_id = _normalise_id(annotation["category_id"])
        if image_id not in files or category_id not in names:
            reference = f"image {image_id}" if image_id not in files else f"category {category_id}"
            raise UserError(
                f"{file_name} has an annotation of {reference}, which it does not list. Add that "
                "entry, or remove the annotation."
            )
        image_categories[image_id].add(category_id)
    categories = set(names.values())
    rows = [["file", "category", "supercategory"]]
    for image_id, file in files.items():
        ids = image_categories[image_id]
        parents = {str(records[key].get("supercategory") or "") for key in ids} - {"", "none"}
        # A supercategory named like a category, such as COCO's "person", is the same label.
        tags = {names[key] for key in ids} | (parents & categories)
        lists = sorted(tags), sorted(parents - tags)
        rows.append([file, *(json.dumps(values, ensure_ascii=False) for values in lists)])
    return rows


def _index_by_id(records: Any, field: str, file_name: str) -> dict[str, str]:
    """Return each record's `field` by its id. Raise UserError if an id has conflicting values."""
    values_by_id: dict[str, str] = {}
    for record in records:
        if not isinstance(value := record[field], str | int):
            raise KeyError(field)
        existing = values_by_id.setdefault(_normalise_id(record["id"]), str(value))
        if existing != str(value):
            raise UserError(
                f"{file_name} uses the id {record['id']} for {existing!r} and {value!r}. Change "
                "one."
            )
    return values_by_id


def _normalise_id(value: object) -> str:
    """Return one spelling for an id, which exporters write as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")
