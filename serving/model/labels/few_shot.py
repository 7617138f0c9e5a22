"""Fit a new label on the collection's stored features, from example images or text."""

from collections.abc import Callable, Sequence
from itertools import batched

import numpy as np

from catalog.labels.text import normalise_text
from catalog.preprocessing.inputs import BATCH_SIZE, ImageInput
from catalog.runtime.errors import UserError
from index.concepts import fit_concept
from index.vectors import FEATURE_SPACE
from serving.collection.collection import Collection
from serving.model.labels.store import AddedLabel
from serving.model.labels.vocabulary import NO_TEXT_ENCODER_MESSAGE, Vocabulary

MAX_BACKGROUND_SAMPLES = 8192
"""The maximum number of items sampled from the collection to contrast with the examples."""
MIN_ITEM_COUNT, MAX_EXAMPLE_COUNT, MAX_ADDED_LABELS, MAX_NAME_LENGTH = 10, 10_000, 1000, 200


def validate_label_name(name: str, vocabulary: Vocabulary) -> str:
    """Return the normalised `name`. Raise UserError if it cannot be added to `vocabulary`."""
    name = normalise_text(str(name))
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UserError(f"A label name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}.")
    if name in vocabulary.added_concepts:
        return name
    if vocabulary.is_label(name):
        raise UserError(f"The model was fitted with the label {name!r}. Choose another name.")
    if len(vocabulary.added_concepts) >= MAX_ADDED_LABELS:
        raise UserError(f"The limit is {MAX_ADDED_LABELS:,} added labels. Fit again with --labels.")
    return name


def fit_label(
    name: str,
    images: Sequence[ImageInput],
    item_ids: Sequence[str],
    text: str | None,
    vocabulary: Vocabulary,
    collection: Collection,
    compute_features: Callable[[Sequence[ImageInput]], np.ndarray],
) -> AddedLabel:
    """Fit a linear classifier for the label `name`, from the examples `images` and `item_ids`.

    A model with a text encoder also uses `text`, which defaults to `name`, and needs no examples.
    `compute_features` returns the (n, d) backbone features of a batch of images. Raise UserError
    if `collection` stores no features or is too small, or if the example count is out of range.
    """
    if FEATURE_SPACE not in collection.spaces:
        raise UserError(
            "This model's collection stores no backbone features to fit a label on. Repeat its "
            "fit, which reuses the training, with --labels or a backbone that has a text encoder."
        )
    example_count = len(images) + len(item_ids)
    if example_count > MAX_EXAMPLE_COUNT:
        raise UserError(f"Pass up to {MAX_EXAMPLE_COUNT:,} examples, or fit again with --labels.")
    if text is None and not (example_count or vocabulary.text_encoder):
        raise UserError(f"{NO_TEXT_ENCODER_MESSAGE} Or pass a few example images of {name!r}.")
    text = name if text is None and vocabulary.text_encoder else text
    text_concept = None if text is None else vocabulary.encode_text(text)
    if text_concept and not example_count:
        return AddedLabel.from_concept(text_concept, text, 0)
    if len(collection) < MIN_ITEM_COUNT:
        raise UserError(
            f"Fitting a label to examples needs a collection of at least {MIN_ITEM_COUNT} items, "
            f"but it has {len(collection)}. Add items first."
        )
    example_items = collection.select_items([*map(collection.get_location, item_ids)])
    image_features = map(compute_features, batched(images, BATCH_SIZE))
    # Deduplicated, because a repeated example would leak into its own leave-one-out score.
    examples = np.unique(
        np.vstack([example_items.gather_array(FEATURE_SPACE), *image_features]), axis=0
    )
    live_items, rng = collection.select_live_items(), np.random.default_rng(0)
    sample = rng.choice(len(live_items), min(len(live_items), MAX_BACKGROUND_SAMPLES), False)
    background = live_items[np.sort(sample)].gather_array(FEATURE_SPACE)
    concept = fit_concept(examples, background, text_concept)
    return AddedLabel.from_concept(concept, text, len(examples))
