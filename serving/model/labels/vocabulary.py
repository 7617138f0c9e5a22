"""Resolve each name in a query to a fitted label, an added label or free text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from catalog.labels.text import normalise_text
from catalog.runtime.errors import UserError, format_list, make_unknown_name_error
from index.concepts import Concept
from index.options import ParsedQuery
from index.vectors import FEATURE_SPACE, ItemArrays
from serving.model.labels.text_encoder import TextEncoder

MAX_TEXTS_PER_QUERY = 8
"""Limited because each text needs a forward pass of the text encoder."""
SUGGESTION_CUTOFF = 0.6
NO_TEXT_ENCODER_MESSAGE = (
    "This model has no text encoder. Fit it with a frozen backbone that has one, for example with "
    "--set backbone.name=google/siglip-base-patch16-224."
)


@dataclass(frozen=True)
class Vocabulary:
    """The labels of a model, and its text encoder for names that are not labels."""

    fitted_labels: Sequence[str]
    added_concepts: Mapping[str, Concept]
    text_encoder: TextEncoder | None
    no_labels_message: str
    """The error message for a model without labels."""

    @property
    def labels(self) -> list[str]:
        return [*self.fitted_labels, *self.added_concepts]

    def compute_probabilities(self, arrays: ItemArrays) -> np.ndarray:
        """Return (n, len(labels)) probabilities from the `arrays` that a collection stores."""
        columns = [arrays["probabilities"]] if self.fitted_labels else []
        concepts = self.added_concepts.values()
        columns += [concept.compute_probabilities(arrays[FEATURE_SPACE]) for concept in concepts]
        return np.column_stack(columns).astype(np.float32)

    def is_label(self, name: str) -> bool:
        """Return whether `name` is a fitted or added label.

        Raise UserError if it is a value of several columns, as it is then not meant as free text.
        """
        if name in self.added_concepts or name in self.fitted_labels:
            return True
        if matches := [label for label in self.fitted_labels if label.endswith(f"={name}")]:
            raise UserError(f"Several columns have {name!r}. Use one of {format_list(matches)}.")
        return False

    def get_label_index(self, name: str) -> int:
        """Return the index of the fitted label `name` in `labels`.

        Raise UserError if it is an added label, or with the closest match if it is unknown.
        """
        if not self.is_label(name := normalise_text(str(name))):
            raise self._make_unknown_label_error(name)
        if name in self.added_concepts:
            raise UserError(
                f"The label {name!r} was added after the fit, so only classification and search "
                "can use it. Fit again with it in the label table."
            )
        return self.fitted_labels.index(name)

    def encode_text(self, text: str) -> Concept:
        """Return the concept for `text`. Raise UserError if the model has no text encoder."""
        if not self.text_encoder:
            raise UserError(NO_TEXT_ENCODER_MESSAGE)
        return self.text_encoder(normalise_text(str(text)))

    def parse_query(
        self,
        text: str | None,
        with_labels: Sequence[str],
        without_labels: Sequence[str],
        swap: tuple[str, str] | None,
    ) -> ParsedQuery:
        """Resolve the names in a query to label indices and concepts, each required or excluded.

        `swap` excludes its first name and requires its second. `text` is always free text. Any
        other name that is not a label is free text too, with a warning if the model has labels.
        Raise UserError for contradictory names, or for free text without a text encoder.
        """
        if swap is not None and (isinstance(swap, str) or len(swap) != 2):
            raise UserError("A swap must be two labels: the old one and the new one.")
        polarities: dict[str, bool] = {}
        for is_required, argument in ((False, without_labels), (True, with_labels)):
            names = [argument] if isinstance(argument, str) else list(argument)
            for name in names + ([swap[is_required]] if swap else []):
                if polarities.setdefault(normalise_text(str(name)), is_required) != is_required:
                    raise UserError(f"The query is both with and without {name!r}. Remove one.")
        free_texts = [name for name in polarities if not self.is_label(name)]
        if free_texts and not self.text_encoder:
            raise self._make_unknown_label_error(free_texts[0])
        if len(free_texts) > MAX_TEXTS_PER_QUERY:
            raise UserError(
                f"A query may have up to {MAX_TEXTS_PER_QUERY} names that are not labels, but has "
                f"{len(free_texts)}: {format_list(free_texts)}. Remove some."
            )
        labels = {
            self.get_label_index(name): is_required
            for name, is_required in polarities.items()
            if name in self.fitted_labels
        }
        concepts = {
            name: (self.added_concepts.get(name) or self.encode_text(name), is_required)
            for name, is_required in polarities.items()
            if name not in self.fitted_labels
        }
        if text is not None:
            if (text := normalise_text(str(text))) in polarities:
                raise UserError(f"{text!r} is both the text and a label of the query. Remove one.")
            concepts[text] = self.encode_text(text), True
        swap_indices = None
        if swap and not concepts:
            swap_indices = self.get_label_index(swap[0]), self.get_label_index(swap[1])
        warnings = [*map(self._format_free_text_warning, free_texts)] if self.labels else []
        return ParsedQuery(labels, concepts, swap_indices, bool(swap), warnings)

    def _make_unknown_label_error(self, name: str) -> UserError:
        if not self.labels:
            return UserError(self.no_labels_message)
        return make_unknown_name_error("label", name, self.labels)

    def _format_free_text_warning(self, name: str) -> str:
        labels = {label.casefold(): label for label in self.labels}
        matches = get_close_matches(name.casefold(), labels, n=1, cutoff=SUGGESTION_CUTOFF)
        hint = f" Did you mean the label {labels[matches[0]]!r}?" if matches else ""
        return f"{name!r} is not a label, so it was treated as free text.{hint}"
