"""Inspect the labels and warnings of a loaded dataset."""

THREE_FILE_NAMES = ("a.jpg", "b.jpg", "c.jpg")


def get_label_lists(dataset):
    labels = dataset.items.labels
    return [
        [name for name, value in zip(labels.names, row, strict=True) if value == 1]
        for row in labels.to_dense()
    ]


def has_note(dataset, *substrings):
    return any(all(text in warning for text in substrings) for warning in dataset.warnings)
