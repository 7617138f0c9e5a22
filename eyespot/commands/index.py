"""`eyespot index`: edit a model's collection."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from catalog.runtime.devices import Device
from eyespot import options
from eyespot.api import load
from eyespot.terminal import ProgressBars

if TYPE_CHECKING:
    from serving.collection.editor import CollectionEditor
    from serving.collection.results import EditResult

IdsFromOption = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of item ids, or `file` for file names.")
]


def add_items(
    run: options.RunArgument,
    images: options.ImageSourceArgument,
    labels: options.LabelLocationOption = None,
    id_column: options.IdColumnOption = None,
    ids_from: IdsFromOption = None,
    upsert: Annotated[
        bool, Option("--upsert", help="Fully replace existing items with the same ids.")
    ] = False,
    collection: options.CollectionOption = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Add images to the collection. Duplicate content is stored once."""
    with _open_editor(run, collection, device) as editor:
        write_items = editor.upsert if upsert else editor.add
        result = write_items(images, labels, id_column, ids_from=ids_from)
    _print_edit_summary(result)


def remove_items(
    run: options.RunArgument,
    ids: Annotated[list[str], Argument(metavar="ID...", help="Item ids from `eyespot search`.")],
    collection: options.CollectionOption = None,
) -> None:
    """Remove items and erase their stored data. Other ids and the image files are unchanged."""
    from serving.collection.write.writer import CollectionWriter

    with _open_editor(run, collection, "cpu") as editor:
        result = editor.remove(ids)
        CollectionWriter(editor.model, editor.progress).erase_removed_items()
    _print_edit_summary(result)


def rebuild_index(
    run: options.RunArgument,
    images: Annotated[
        str | None, Argument(metavar="[IMAGES]", help="Images to replace the collection with.")
    ] = None,
    labels: options.LabelLocationOption = None,
    id_column: options.IdColumnOption = None,
    recall: Annotated[
        float | None,
        Option(metavar="R", help="Target recall@10 of approximate indexes. Initially 0.95."),
    ] = None,
    ids_from: IdsFromOption = None,
    collection: options.CollectionOption = None,
    device: options.DeviceOption = "auto",
) -> None:
    """Rebuild the indexes. IMAGES replace the items, and --labels alone relabels them."""
    with _open_editor(run, collection, device) as editor:
        result = editor.rebuild(images, labels, id_column, recall, ids_from=ids_from)
    _print_edit_summary(result)


def compact_index(run: options.RunArgument, collection: options.CollectionOption = None) -> None:
    """Merge the collection's segments, and erase removed or replaced items."""
    with _open_editor(run, collection, "cpu") as editor:
        print(f"The collection has {editor.compact().items:,} items after compaction.")


def export_vectors(
    run: options.RunArgument,
    out: Annotated[Path, Option(metavar="FILE.parquet", help="The file to write.")],
    space: Annotated[
        str | None, Option(metavar="NAME", help="The embedding space. Default: ladder.")
    ] = None,
    collection: options.CollectionOption = None,
) -> None:
    """Write every item's file, id, vector and columns to Parquet."""
    model = load(run, collection=collection, device="cpu")
    model.export(out, space)
    space = model.searcher.resolve_space(space)
    print(f"Wrote {len(model.collection):,} vectors of {space} to {out}.")


@contextmanager
def _open_editor(run: Path, collection: Path | None, device: Device) -> Iterator[CollectionEditor]:
    from serving.collection.editor import CollectionEditor

    with ProgressBars() as progress:
        yield CollectionEditor(load(run, collection=collection, device=device), progress)


def _print_edit_summary(result: EditResult) -> None:
    print(
        f"The collection has {result.items:,} items: {len(result.added):,} added, "
        f"{len(result.removed):,} removed, {result.relabelled:,} relabelled"
        + (f", {len(result.replaced):,} replaced." if result.replaced else ".")
    )
