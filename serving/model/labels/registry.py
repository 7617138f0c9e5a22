"""A snapshot of a model's fitted and added labels, and the edits that produce the next one."""

from dataclasses import dataclass, field, replace

from catalog.labels.text import normalise_text
from catalog.runtime.errors import make_unknown_name_error
from serving.model.labels.store import AddedLabel, LabelStore, read_added_labels
from serving.model.labels.vocabulary import Vocabulary


@dataclass(frozen=True)
class LabelRegistry:
    """Immutable, so that refreshing a copy of a `Model` does not affect requests in progress."""

    store: LabelStore
    vocabulary: Vocabulary
    added_labels: dict[str, AddedLabel] = field(default_factory=dict)
    signature: tuple[int, ...] = ()
    """The store's file signature when `added_labels` was read."""

    @property
    def is_stale(self) -> bool:
        return self.store.file_signature != self.signature

    def load_latest(self) -> "LabelRegistry":
        """Return a snapshot of the store. A fitted label hides an added one of the same name."""
        signature = self.store.file_signature
        stored_labels = read_added_labels(self.store.directory)
        labels = {
            name: label
            for name, label in stored_labels.items()
            if name not in self.vocabulary.fitted_labels
        }
        concepts = {name: label.concept for name, label in labels.items()}
        vocabulary = replace(self.vocabulary, added_concepts=concepts)
        return LabelRegistry(self.store, vocabulary, labels, signature)

    def save_label(self, name: str, label: AddedLabel) -> "LabelRegistry":
        """Store `label` as `name`, and return the new snapshot."""
        with self.store.edit_labels() as labels:
            labels[name] = label
        return self.load_latest()

    def delete_label(self, name: str) -> "LabelRegistry":
        """Delete `name` and return the new snapshot. Raise UserError if it was not added."""
        with self.store.edit_labels() as labels:
            if not labels.pop(normalise_text(name), None):
                raise make_unknown_name_error("added label", name, labels)
        return self.load_latest()
