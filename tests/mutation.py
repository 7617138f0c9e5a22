"""Seeded mutation of valid files, for fuzz tests of parsers."""

import random
import re
from collections.abc import Iterator, Sequence

_TOKEN_PATTERN = re.compile(rb'"[^"]*"|[\w.+-]+')
_REPLACEMENT_TOKENS = (
    *(b"0", b"-1", b"0.5", b"1e308", b"1e999", b"NaN", b"9" * 20, b"9" * 400),
    *(b'"7"', b'"x"', b'""', b'"-5"', b'"1e30"', b'"nan"', b"null", b"true", b"[]", b"{}", b"[[]]"),
    *(b";", b"(", b")", b"'", b"[", b"=", b"END", b"BEGIN", b"LINK", b"TREE", b""),
)


def generate_mutations(
    data: bytes, count: int, seed: int = 0, extra_tokens: Sequence[bytes] = ()
) -> Iterator[bytes]:
    """Yield `count` copies of `data`, each with one or two random mutations."""
    rng, replacements = random.Random(seed), (*_REPLACEMENT_TOKENS, *extra_tokens)
    for _ in range(count):
        mutated = data
        for _ in range(rng.randint(1, 2)):
            mutated = _mutate_once(mutated, rng, replacements)
        yield mutated


def _mutate_once(data: bytes, rng: random.Random, replacements: Sequence[bytes]) -> bytes:
    """Truncate `data`, delete a range, overwrite a byte or replace a token."""
    offset = rng.randrange(len(data) + 1)
    tokens = list(_TOKEN_PATTERN.finditer(data))
    match rng.randrange(6):
        case 0:
            return data[:offset]
        case 1:
            return data[:offset] + data[offset + rng.randint(1, 12) :]
        case 2 | 3 if tokens:
            start, end = rng.choice(tokens).span()
            return data[:start] + rng.choice(replacements) + data[end:]
    return (
        data[:offset] + bytes([rng.choice([0, 127, 255, rng.randrange(256)])]) + data[offset + 1 :]
    )
