"""Parse the sidecar files of a WebDataset tar, and assign them to its images."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from catalog.labels.text import replace_surrogates
from catalog.runtime.errors import UserError, format_list

OPENERS: dict[str, Any] = {"gz": gzip.open, "tgz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
MAX_SIDECAR_BYTES = 2**20
SIDECAR_PATTERN = re.compile(r"(?is)(.*)\.(cls|json|txt)(?:\.(gz|bz2|xz))?")
"""The groups are the stem, the format and the optional compression."""


class SidecarIndex:
    """The parsed sidecars of the tar `shard_name`."""

    def __init__(self, shard_name: str) -> None:
        self.shard_name = shard_name
        self._values: dict[str, dict[str, list[Any]]] = defaultdict(dict)
        """Stem, then format, to the content of each member with that name, in archive order."""

    def add_member(self, match: re.Match[str], data: bytes) -> str:
        """Parse the member whose name gave `match`. Return the reason for skipping it, or "".

        `data` may be truncated to MAX_SIDECAR_BYTES + 1 bytes.
        """
        stem, suffix, compression = match[1], match[2].lower(), match[3]
        try:
            if compression and len(data) <= MAX_SIDECAR_BYTES:
                with OPENERS[compression.lower()](io.BytesIO(data)) as file:
                    data = file.read(MAX_SIDECAR_BYTES + 1)
        except (OSError, EOFError, zlib.error, lzma.LZMAError):
            return "it cannot be decompressed, so it gives no labels"
        if len(data) > MAX_SIDECAR_BYTES:
            return f"it exceeds the limit of {MAX_SIDECAR_BYTES >> 20} MiB for a sidecar"
        try:
            text = data.decode("utf-8-sig").strip()
            value = json.loads(text) if suffix == "json" else text
            json.dumps(value, ensure_ascii=False).encode()  # Rejects unpaired surrogates.
        except (ValueError, RecursionError):
            encoding = "JSON" if suffix == "json" else "UTF-8"
            return f"it is not valid {encoding}, so it gives no labels"
        self._values[stem].setdefault(suffix, []).append(value)
        return ""

    def build_records(
        self, images: Collection[str], member_counts: Counter[str], warnings: list[str]
    ) -> list[dict[str, Any]]:
        """Return the merged sidecars of each of `images`, and report unused ones in `warnings`.

        `member_counts` is the number of members with each image name. Raise UserError if repeated
        names make a record ambiguous.
        """
        image_stems = Counter(name.rpartition(".")[0] for name in member_counts)
        sample_sizes = Counter(_split_stem(name)[0] for name in member_counts.elements())
        qualified_stems = self._group_qualified_stems(image_stems)
        records, unused_stems = [], set(self._values)
        for name in images:
            # WebDataset's key ends at the first dot, so a.left.jpg and a.right.jpg share a.cls.
            image_stem, key = name.rpartition(".")[0], _split_stem(name)[0]
            extra_stems = qualified_stems.get(key, [])
            record: dict[str, Any] = {}
            for stem in dict.fromkeys([key, image_stem, *extra_stems]):
                unused_stems.discard(stem)
                qualifier = replace_surrogates(_split_stem(stem)[1])
                prefix = f"{qualifier}." if stem in extra_stems else ""
                owner_count = sample_sizes[key] if prefix or stem == key else image_stems[stem]
                for suffix, values in self._values.get(stem, {}).items():
                    self._check_repeats(name, member_counts[name], owner_count, values)
                    fields = values[-1]
                    if not isinstance(fields, dict):
                        fields = {prefix + suffix: fields}
                    record |= {prefix * (k in record) + k: value for k, value in fields.items()}
            records.append(record)
        unused = [f"{stem}.{suffix}" for stem in unused_stems for suffix in self._values[stem]]
        if unused:
            warnings.append(
                f"Sidecars in {self.shard_name} with no image, ignored ({len(unused):,}): "
                f"{format_list(map(repr, sorted(unused)))}."
            )
        return records

    def _group_qualified_stems(self, image_stems: Collection[str]) -> dict[str, list[str]]:
        """Return, by sample key, the stems such as 0000.info that describe a whole sample.

        The dot in H.erato_2.json is part of a name, so a qualifier must recur, or its key must be
        an image's stem. A qualifier that images also have, such as left, denotes one view.
        """
        image_qualifiers = {_split_stem(stem)[1] for stem in image_stems} | {""}
        qualifier_counts = Counter(_split_stem(stem)[1] for stem in self._values)
        groups = defaultdict(list)
        for stem in sorted(self._values):
            key, qualifier = _split_stem(stem)
            is_sample_field = key in image_stems or qualifier_counts[qualifier] > 1
            if is_sample_field and qualifier not in image_qualifiers:
                groups[key].append(stem)
        return groups

    def _check_repeats(
        self, image: str, copy_count: int, owner_count: int, values: Sequence[Any]
    ) -> None:
        """Raise UserError unless the last of a sidecar's `values` certainly describes `image`.

        The tar has `copy_count` members named `image`, and `owner_count` images match the sidecar.
        With one image, a repeated sidecar is an update, as `tar --update` writes.
        """
        has_conflict = max(copy_count, owner_count) > 1 and any(v != values[0] for v in values[1:])
        if has_conflict or len(values) < copy_count:
            raise UserError(
                f"{self.shard_name} repeats the sample key of {image!r} with different sidecars, "
                "so its labels are ambiguous. Use unique keys, or one tar per batch."
            )


def _split_stem(path: str) -> tuple[str, str]:
    """Split `path` at the first dot of its base name, into a sample key and a qualifier."""
    directory, slash, name = path.rpartition("/")
    key, _, qualifier = name.partition(".")
    return directory + slash + key, qualifier
