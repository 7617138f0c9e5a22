"""Sources on a local S3 server."""

import os
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from catalog.images.codec import encode_image
from catalog.preprocessing.inputs import load_photo
from catalog.preprocessing.inspection import inspect_dataset
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from catalog.runtime.urls import redact_urls
from catalog.sources.dataset import LabelSettings, read_items
from catalog.sources.factory import open_source
from cluster.presets.loader import load_run_config
from s3_server import build_tar, encode_grey_png, read_grey_levels, start_s3_server

NOISE_PNG = encode_image(np.random.default_rng(0).integers(255, size=(128, 128, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def bucket():
    with start_s3_server() as local_bucket:
        for name, grey_level in (("cats/a 1.png", 1), ("dogs/b.png", 2), ("dogs/bare", 3)):
            local_bucket.put_object(f"pets/{name}", encode_grey_png(grey_level))
        for name in ("cats/", ".hidden.png", "run/.eyespot", "run/sheet.png", "notes.txt"):
            local_bucket.put_object(f"pets/{name}", b"")
        local_bucket.put_object("odd [2024]//c.png", encode_grey_png(5))
        local_bucket.put_object("pets-too/c.png", encode_grey_png(4))
        local_bucket.put_object("labels.csv", b"file,label\na 1.png,x\nb.png,y\n")
        local_bucket.put_object("noise/a.png", NOISE_PNG)
        local_bucket.put_object(
            "noise.tar", build_tar([("a.png", NOISE_PNG), ("b.png", NOISE_PNG)])
        )
        yield local_bucket


def test_prefix_reads_like_directory(bucket):
    for location in (f"{bucket.url}/pets", f"{bucket.url}/pets/", Path(f"{bucket.url}/pets")):
        source = open_source(location)
        assert read_grey_levels(source) == {"cats/a 1.png": 1, "dogs/b.png": 2, "dogs/bare": 3}
    assert read_items(source, LabelSettings()).items.labels.names == ["cats", "dogs"]
    items = read_items(source, LabelSettings(table=f"{bucket.url}/labels.csv")).items
    assert items.columns["label"].to_pylist() == ["x", "y", None]
    assert read_grey_levels(open_source(f"{bucket.url}/pets/*/b*")) == {
        "dogs/b.png": 2,
        "dogs/bare": 3,
    }
    assert load_photo(f"{bucket.url}/pets/dogs/bare").data == encode_grey_png(3)
    source = open_source(f"s3://key:p@ss@{bucket.url[5:]}/odd [2024]")
    assert [*read_grey_levels(source).values()] == [5]
    with pytest.raises(UserError, match=r"nothing at .*/pets-three"):
        open_source(f"{bucket.url}/pets-{{too,three}}")
    for missing_url in (f"{bucket.url}/pet", "s3://absent/a", f"{bucket.url}/a.tar"):
        with pytest.raises(UserError, match=f"nothing at {missing_url}"):
            open_source(missing_url)


def test_listing_is_paginated_and_detects_changes(bucket):
    for index in range(1100):
        bucket.put_object(f"many/{index:04}.png", b"x")
    original_source = open_source(f"{bucket.url}/many")
    assert list(original_source.files) == [f"{index:04}.png" for index in range(1100)]
    bucket.put_object("many/1099.png", b"y")
    assert open_source(f"{bucket.url}/many").signature != original_source.signature


@pytest.mark.parametrize("key", ["noise", "noise.tar"])
def test_dropped_connection_is_retried(bucket, key):
    source = open_source(f"{bucket.url}/{key}")
    bucket.proxy.remaining_drops = 2
    assert {load_photo().data for _, load_photo in source.iter_photos()} == {NOISE_PNG}
    assert bucket.proxy.remaining_drops == 0


def test_persistent_failure_raises_instead_of_skipping_images(bucket, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 2)
    monkeypatch.setattr(bucket.proxy, "remaining_drops", 1000)
    with pytest.raises(UserError, match=r"Cannot read s3://photos/noise/a\.png: .* repeat the"):
        inspect_dataset(f"{bucket.url}/noise", LabelSettings(), NullProgress())


def test_rejected_credentials_are_explained_and_redacted(bucket, monkeypatch):
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not/the+secret")
    with bucket.enforce_credentials():
        for user_info in ("", f"{key}:not/the+secret@"):
            for path in ("pets", "noise.tar", "*.tar"):
                with pytest.raises(UserError, match=r"refused.*AWS_ACCESS_KEY_ID") as error:
                    open_source(f"s3://{user_info}photos/{path}")
                assert key not in str(error.value) and "the+secret" not in str(error.value)
        source = open_source(f"s3://{key}:{quote(secret, '')}@photos/noise.tar")
        assert (source.name, source.load_photo("b.png").data) == (
            "s3://photos/noise.tar",
            NOISE_PNG,
        )


def test_presigned_url_is_read_and_signature_is_redacted(bucket):
    source = open_source(presigned_url := bucket.presign_url("noise.tar"))
    assert (source.name, source.load_photo("b.png").data) == (
        presigned_url.partition("?")[0],
        NOISE_PNG,
    )
    config = load_run_config("quick", None, {"labels.table": bucket.presign_url("labels.csv")})
    assert read_items(f"{bucket.url}/pets", config.labels).items.labels.names == ["x", "y"]
    with pytest.raises(UserError, match=r"nothing at http.*/absent\.tar\.") as error:
        open_source(bucket.presign_url("absent.tar"))
    output = f"{config.to_toml()} {config.to_flat_dict()} {error.value} {source.directory}"
    assert "Signature" not in output


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:p@ss@host/a@2x.png?sig=1&b=2", "https://host/a@2x.png"),
        ("simplecache::s3://KEY:se/cr+et@bucket/a", "simplecache::s3://bucket/a"),
        ("--labels=https://token@host:81/t.csv", "--labels=https://host:81/t.csv"),
        ("s3://KEY:/1/secret@bucket/a", "s3://bucket/a"),
        ("https://host/l.csv?SECRET", "https://host/l.csv"),
        ("abfs://box@account.net/l.csv", "abfs://box@account.net/l.csv"),
        ("https:/me:word@host/a", "https:/host/a"),
        *((url, url) for url in ("http://host:80/a@b.png", "s3://b/s-??.tar", "a:b@c?d=e")),
    ],
)
def test_only_credentials_are_redacted(url, expected):
    assert redact_urls(url) == expected
