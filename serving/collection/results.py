"""The result types of searches and edits, shared by `Model` and the HTTP client."""

from dataclasses import dataclass

from catalog.runtime.csv_writer import disambiguate_column_names


@dataclass(frozen=True)
class Hit:
    """One search result."""

    id: str
    file: str
    score: float
    """The ranking score of the search method. Higher is better."""
    similarity: float
    """The similarity to the unedited query, in the searched space."""
    probabilities: dict[str, float]
    """For each label in the query; 0 or 1 if the label table has it."""
    columns: dict[str, object]
    """The item's row of the label table."""

    def to_dict(self) -> dict[str, object]:
        """Return the fields with `columns` flattened. A clashing column name gets a prefix."""
        fields = {name: value for name, value in vars(self).items() if name != "columns"}
        column_names = disambiguate_column_names(self.columns, fields)
        return fields | dict(zip(column_names, self.columns.values(), strict=True))


@dataclass(frozen=True)
class EditResult:
    """A summary of one edit of a collection."""

    items: int
    """The number of items after the edit."""
    added: list[str]
    """The ids of the new items."""
    removed: list[str]
    """The ids of the removed items."""
    relabelled: int
    """The number of existing items whose values changed."""
    replaced: tuple[str, ...] = ()
    """The ids of the items whose image was replaced."""
    ids: tuple[str, ...] = ()
    """The id of each input image, whether it is new or was already in the collection."""
