"""Decode and normalise text from files and user input."""

import codecs
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from catalog.runtime.errors import UserError

UNNORMALISED_PATTERN = "[^ -~]|^ | $|  "
"""`normalise_text` changes only text that contains this pattern."""
TEXT_BLOCK_SIZE = 2**22
ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "cp1252"
_NON_ASCII_WORD = re.compile(rb"[A-Za-z]{0,2}[\x80-\xff][A-Za-z\x80-\xff]*")
_MOJIBAKE_PATTERN = re.compile(
    "(?=.?[À-ÖØ-öø-ÿ])[¡-ª¬-º¼-ÿ]{4}"  # Cyrillic, Greek, Hebrew, Chinese and Korean
    "|ƒ[A-Za-z]|Ž[“”]"  # Shift JIS
    "|[a-z][ŽŸ]|Ÿ[a-z]|[A-Za-z][£¥§¬¿‚ˆ‰‹›˜][a-z]|[a-z][³¹][a-z]{2}"  # Mac, DOS, Central European
    "|Ã[¡-º¼-¿]"  # UTF-8 with an invalid byte elsewhere
)
"""Matches what other encodings give when they are decoded as Windows-1252."""
_WIDTH_VARIANT_PATTERN = re.compile("[\uff01-\uff9f]+")


def normalise_header(column_name: str) -> str:
    """Return `column_name` case-folded and without separators, for comparison."""
    return re.sub(r"[\s_.#-]+", "", normalise_text(column_name).casefold())


def find_header(headers: Collection[str], name: str) -> str | None:
    """Return the header equal to `name`, or else equal except for case and separators, or None."""
    if name in headers:
        return name
    key = normalise_header(name)
    return next((header for header in headers if normalise_header(header) == key), None)


def normalise_text(text: str) -> str:
    """Return `text` in NFC, with whitespace collapsed and zero-width characters removed."""
    text = replace_surrogates(text.replace("\u200b", "").replace("\ufeff", ""))
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold_width(text: str) -> str:
    """Return `text` with full-width ASCII and half-width katakana in their standard forms."""
    return _WIDTH_VARIANT_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON escapes can produce, with U+FFFD."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def read_text_file(path: Path) -> str:
    """Return the text of `path`. Raise UserError if it is in none of ENCODINGS."""
    return "".join(iter_text_blocks(path))


def iter_text_blocks(path: Path) -> Iterator[str]:
    """Yield the text of `path` in blocks of whole lines, of about TEXT_BLOCK_SIZE characters."""
    try:
        with path.open(encoding=_detect_encoding(path), newline="") as file:
            while block := file.read(TEXT_BLOCK_SIZE) + file.readline():
                if "\0" in block:
                    raise _make_encoding_error(path)
                yield block
    except UnicodeError:
        raise _make_encoding_error(path) from None


def _detect_encoding(path: Path) -> str:
    """Return the member of ENCODINGS that decodes `path`. Raise UserError if there is none."""
    import chardet

    data = path.read_bytes()
    result = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)
    encoding = result["encoding"]
    if not encoding or (codecs.lookup(encoding).name == "cp1252" and _is_mojibake(data)):
        raise _make_encoding_error(path)
    return encoding


def _is_mojibake(data: bytes) -> bool:
    """Return whether over a third of the non-ASCII words in `data` are implausible in cp1252.

    chardet cannot distinguish code pages in a table, which has too little prose.
    """
    if data.isascii() or not (first_match := re.search(rb"[\x80-\xff]", data)):
        return False
    start = max(0, first_match.start() - 2)
    matches = _NON_ASCII_WORD.finditer(data, start, start + TEXT_BLOCK_SIZE)
    words = [match[0].decode("cp1252", "replace") for match in matches]
    return 3 * sum(bool(_MOJIBAKE_PATTERN.search(word)) for word in words) > len(words)


def _make_encoding_error(path: Path) -> UserError:
    return UserError(
        f"{path.name} is not UTF-8, UTF-16 or Windows-1252. Save it as CSV UTF-8, .xlsx or "
        ".parquet."
    )
