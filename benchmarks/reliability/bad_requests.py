"""Fuzz a server with mutated requests until it has rejected 1,000, and count the status codes.

    python -m benchmarks.reliability.bad_requests tests/format/1/model

A mutated request may still be valid and return 200. None may return 500 or a non-JSON error.
"""

import argparse
import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from urllib.parse import quote

import httpx

from benchmarks.harness.clients import build_serve_arguments, start_server
from benchmarks.harness.results import write_results
from catalog.images.codec import Photo, encode_image

EDGE_VALUES = [
    *(None, True, -1, 0, 2**63, 10**30, 0.5, -1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "=", "a=", "\0", "\ud800", "é" * 5000, "../secret", "<b>", "%s{0}", "nan", "1e999"),
    *([], {}, [[]], [None], [""], ["a", "a"], [1e30], [[0.0] * 10] * 3, [0] * 20_000, {"a": {}}),
]
OPTIONS = {
    "k": [1, 1000],
    "space": ["z1", "ladder", "templates", "features"],
    "method": ["nn", "sim", "comp-slight", "comp-heavy"],
    "distance": ["cosine", "minkowski"],
    "power": [0.5, 16],
    "edit_weight": [0, 1000],
}
CONTENT_TYPES = ["", "text/plain", "application/json", "multipart/form-data"]
CONTENT_TYPES += [
    f"multipart/form-data; boundary=b; charset={charset}" for charset in ("x", "utf-16", "hex")
]


def build_valid_bodies(client: httpx.Client, image: bytes, item_id: str) -> list[tuple[str, dict]]:
    model_info = client.get("/v1/model").json()
    swap, codes = model_info["labels"][:2], [[0.0] * 10] * 4
    filters = [f"{name}=1" for name in model_info["columns"][-1:]]
    specimens = [{"image": image}, {"item": item_id}, {"codes": codes}]
    return [
        *((route, {"images": [image]}) for route in ("encode", "classify", "segment")),
        ("decode", {"codes": [codes], "alpha": True}),
        ("generate", {"count": 2, "seed": 1}),
        *(("search", specimen | {"k": 3, "where": filters}) for specimen in specimens),
        *(
            ("search", specimen | {"swap": swap, "with": swap[1:], "without": []})
            for specimen in specimens
        ),
        *(("edit", specimen | {"swap": swap, "strengths": [1]}) for specimen in specimens),
    ]


def mutate_value(value: object, rng: Random) -> object:
    """Return `value` with one randomly chosen part, at any depth, changed."""
    if isinstance(value, bytes) and value and rng.random() < 0.8:
        offset = rng.randrange(len(value) if rng.random() < 0.5 else min(200, len(value)))
        return value[:offset] + rng.choice([b"", rng.randbytes(4) + value[offset + 4 :]])
    if isinstance(value, list) and value and rng.random() < 0.7:
        return rng.choice([[mutate_value(value[0], rng), *value[1:]], value[1:], value * 65])
    if isinstance(value, dict):
        name, option = rng.choice([*value]), rng.choice([*OPTIONS])
        changes = [{name: mutate_value(value[name], rng)}] * 4
        changes += [{option: rng.choice(choices)} for choices in (OPTIONS[option], EDGE_VALUES)]
        return value | rng.choice(changes)
    return rng.choice(EDGE_VALUES)


def encode_json(body: object) -> tuple[bytes, str]:
    text = json.dumps(body, default=lambda data: b64encode(data).decode())
    return text.encode(), "application/json"


def encode_form(body: dict) -> tuple[bytes, str]:
    parts = []
    for name, values in body.items():
        for value in values[:100] if isinstance(values, list) else [values]:
            file = '; filename="a.png"' if isinstance(value, bytes) else ""
            header = f'--b\r\nContent-Disposition: form-data; name="{name}"{file}\r\n\r\n'
            parts += [header.encode(), value if file else _encode_text(value), b"\r\n"]
    return b"".join([*parts, b"--b--\r\n"]), "multipart/form-data; boundary=b"


def _encode_text(value: object) -> bytes:
    return str(value).encode(errors="surrogatepass")[:8000]


def send_fuzzed_requests(
    client: httpx.Client, count: int, seed: int = 0
) -> Iterator[httpx.Response]:
    rng, item_id = Random(seed), client.get("/v1/items").json()["items"][0]["id"]
    pixels = Photo.from_bytes(
        client.get(f"/v1/items/{item_id}/thumbnail").content, ""
    ).decode_rgba()
    files = [encode_image(pixels, suffix) for suffix in (".png", ".jpg", ".webp", ".tif")]
    files += [encode_image(array) for array in (pixels[:1, :1], pixels[:1], pixels * 0)]
    bodies = [body for image in files for body in build_valid_bodies(client, image, item_id)]
    paths = ["items/{}", "items/{}/thumbnail", "{}", "search?k={}"]
    paths += [f"items?{name}={{}}" for name in ("where", "offset", "limit")]
    for _ in range(count):
        (route, body), chance = rng.choice(bodies), rng.random()
        if chance < 0.1:
            path = rng.choice(paths).format(quote(_encode_text(rng.choice(EDGE_VALUES)), ""))
            yield client.request(rng.choice(["GET", "GET", "GET", "PUT"]), f"/v1/{path}")
            continue
        content, content_type = rng.choice([encode_json, encode_form])(
            body if chance < 0.3 else mutate_value(body, rng)
        )
        if chance < 0.2:
            content_type = rng.choice(CONTENT_TYPES)
        elif chance < 0.3:
            content = (
                mutated
                if isinstance(mutated := mutate_value(content, rng), bytes)
                else _encode_text(mutated)
            )
        yield client.post(f"/v1/{route}", content=content, headers={"content-type": content_type})


def has_error_message(response: httpx.Response) -> bool:
    return response.headers.get("content-type") == "application/json" and bool(
        response.json()["error"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--count", type=int, default=1000, help="rejected requests to stop after")
    arguments, counts, json_error_counts = parser.parse_args(), Counter(), Counter()
    with (
        start_server(build_serve_arguments(arguments.run)) as server,
        httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
    ):
        for response in send_fuzzed_requests(client, 10 * arguments.count):
            counts[response.status_code] += 1
            json_error_counts[response.status_code] += response.is_error and has_error_message(
                response
            )
            if counts.total() - counts[200] == arguments.count:
                break
    rows = [
        {"status": status, "requests": count, "with_json_error": json_error_counts[status]}
        for status, count in sorted(counts.items())
    ]
    write_results("bad-requests", rows)


if __name__ == "__main__":
    main()
