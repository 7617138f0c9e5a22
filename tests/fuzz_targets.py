"""A valid input for each of the project's parsers, and the call that consumes a mutation of it."""

import gzip
import io
import json
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import ExifTags, Image

import eyespot
from catalog.calibration.scales import read_scale
from catalog.calibration.standards import read_standard
from catalog.codes import CODE_NAMES
from catalog.images.codec import Photo
from catalog.images.formats.icc_profiles import ADOBE_GAMMA, ADOBE_RGB_PRIMARIES, build_icc_profile
from catalog.labels.text import normalise_text
from catalog.runtime.append_log import WORK_FILE_PREFIX, AppendLog
from catalog.runtime.errors import UnreadableImageError, UserError
from catalog.runtime.output_lock import find_modified_files
from catalog.runtime.progress import NullProgress
from catalog.sources.dataset import LabelSettings, read_items
from catalog.sources.factory import open_source
from catalog.sources.landmarks import read_landmarks
from cluster.pipeline.run_directory import StageOutput
from cluster.presets.loader import load_run_config
from cluster.sweeps.search_space import load_search_space
from eyespot.fit_options import parse_overrides
from eyespot.jobs.stimuli import load_original_photo
from image_encoders import SAMPLE_RGB, encode_all_formats, encode_tiff, encode_with_pillow
from s3_server import build_tar
from serving.collection.conditions import SegmentColumn
from serving.collection.filters import parse_conditions
from serving.collection.search import EmbeddedQuery
from studies.evolution.landscapes import parse_landscapes
from studies.stimuli.code_table import read_codes
from studies.stimuli.paths import parse_code_indices
from studies.stimuli.render import Look
from studies.stimuli.trait_edits import build_trait_series
from studies.traits.palette import read_palette
from workbook_encoders import build_ods_members, build_xlsx_members, encode_zip

STORED_DIRECTORY = Path(__file__).parent / "format" / "2"
IMAGE_NAMES = ["a.png", "b.png", "c.png"]
SMALL_RGB = np.ascontiguousarray(SAMPLE_RGB[:8, :8])
SMALL_PNG = encode_with_pillow("PNG", SMALL_RGB)
ROWS = [
    ("file", "label", "tags", "span", "worn", "split", "specimen"),
    ("a.png", "é", "p|q", 1.5, "yes", "train", "007"),
    ("b.png", "y", '["p", "r"]', -2e3, "no", "test", "008"),
    ("c.png", "y", "q", 3, "NA", "train", "007"),
]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}],
    "categories": [{"id": 1, "name": "cat", "supercategory": "pet"}, {"id": 2, "name": "dog"}],
    "annotations": [{"image_id": 1, "category_id": 1}, {"image_id": 2, "category_id": 2}],
}
HUGGING_FACE_METADATA = b'{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'


class FuzzTarget(NamedTuple):
    """A valid input, and a function that parses it or a mutation in a prepared directory."""

    data: bytes
    parse: Callable[[bytes], object]


def prepare_directory():
    """Write the images and the model that the targets expect to the working directory."""
    Path("images").mkdir()
    for name in IMAGE_NAMES:
        Path("images", name).write_bytes(SMALL_PNG)
    shutil.copytree(STORED_DIRECTORY / "model", "model")
    shutil.copy(STORED_DIRECTORY / "moth0024.png", "moth.png")


def create_file_target(name, data, read_file, encode=bytes):
    """Return a target that writes `encode(mutation)` to the file `name`, and reads its path."""

    def parse_mutation(mutated):
        (path := Path(name)).parent.mkdir(exist_ok=True)
        path.write_bytes(encode(mutated))
        return read_file(path)

    return FuzzTarget(data.encode() if isinstance(data, str) else data, parse_mutation)


def create_text_target(text, parse_text):
    """Return a target that decodes a mutation as Python decodes a command-line argument."""
    return FuzzTarget(text.encode(), lambda data: parse_text(data.decode(errors="surrogateescape")))


def read_label_table(path):
    return read_items("images", LabelSettings(table=str(path)))


def read_shard(path):
    source = open_source(path)
    for _, load_photo in source.iter_photos():
        with suppress(UnreadableImageError):
            load_photo()
    return read_items(source, LabelSettings())


def encode_parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def create_workbook_target(name, members, member_name):
    def encode(content):
        return encode_zip(members | {member_name: content})

    return create_file_target(name, members[member_name], read_label_table, encode)


def create_table_targets():
    xlsx, ods = build_xlsx_members(ROWS, "B3:B4"), build_ods_members(ROWS)
    tables = {
        "labels.csv": 'file,label,tags,span,split\na.png,é,"p, q",1.5,train\nb,y,q|p,-2e3,test\n',
        "semicolons.csv": "Title\nspecimen;span;mass;tags\na;1,5;1.200;p q\nb;2,25;3.400;q\n",
        "labels.jsonl": "\n".join(map(json.dumps, RECORDS)),
        "coco.json": json.dumps(COCO),
        "labels.parquet": encode_parquet(pa.Table.from_pylist(RECORDS)),
        "labels.xlsx": encode_zip(xlsx),
    }
    files = {name: (data, read_label_table) for name, data in tables.items()}
    files |= {
        "reflectance.csv": ("reflectance,x,y\n18%,1,2\n99 %,3.5,4\n", read_colour_standard),
        "standard.csv": ("R;G;B\n0,5;0,25;1\n0;0,1;0,2\n", read_colour_standard),
        "palette.csv": (
            'name,colour\na,#e08000\nb,224 128 1\nc,"hsl(0,100%,50%)"\n',
            lambda path: read_palette(path, []),
        ),
        "codes.csv": (
            f"{','.join(CODE_NAMES)}\n{','.join(['-0.5'] * len(CODE_NAMES))}\n",
            lambda path: read_codes(path, NullProgress()),
        ),
        "points.csv": ("file,x1,y1,x2,y2\na.png,1,2.5,3,4\nb.png,,,5,6\n", read_points),
        "points.tps": ("LM=2\n1 2,5\n-1 -1\nIMAGE=a.png\nID=0\nSCALE=0.01\n", read_points),
        "points/a.txt": ("1 2.5\nNA NA\n", lambda path: read_points(path.parent)),
        "scale.tps": ("LM=0\nIMAGE=a.png\nSCALE=0,01\n", lambda path: parse_scale(f"{path}:cm")),
    }
    return {name: create_file_target(name, *arguments) for name, arguments in files.items()} | {
        "xlsx sheet": create_workbook_target("sheet.xlsx", xlsx, "xl/worksheets/sheet1.xml"),
        "ods content": create_workbook_target("content.ods", ods, "content.xml"),
    }


def read_colour_standard(path):
    return read_standard(str(path), [])


def read_points(path):
    return read_landmarks(path, Path("images"), IMAGE_NAMES)


def parse_scale(text):
    return read_scale(text, Path("images"), IMAGE_NAMES, {"ppm": [1.5, None, "2,5"]}, [])


def create_shard_targets():
    sidecar = json.dumps({"tags": ["p", "q"], "span": 1.5, "split": "train"}).encode()
    images = {"image": [{"bytes": SMALL_PNG, "path": name} for name in "ab"], "label": [0, 1]}

    def encode_tar(json_sidecar=sidecar, name="1.left.png"):
        members = [("0.png", SMALL_PNG), ("0.json", json_sidecar), (name, SMALL_PNG)]
        return build_tar([*members, ("1.cls.gz", gzip.compress(b"cat", mtime=0))])

    def encode_shard(metadata):
        return encode_parquet(pa.table(images, metadata={"huggingface": metadata}))

    return {
        "tar": create_file_target("0.tar", encode_tar()[:4608], read_shard),
        "tar.gz": create_file_target("0.tar.gz", gzip.compress(encode_tar(), mtime=0), read_shard),
        "tar sidecar": create_file_target("1.tar", sidecar, read_shard, encode_tar),
        "tar member name": create_file_target(
            "2.tar",
            "split=test/a/1.left.png",
            read_shard,
            lambda name: encode_tar(name=os.fsdecode(name)),
        ),
        "parquet shard": create_file_target(
            "0.parquet", encode_shard(HUGGING_FACE_METADATA), read_shard
        ),
        "parquet metadata": create_file_target(
            "1.parquet", HUGGING_FACE_METADATA, read_shard, encode_shard
        ),
    }


def decode_photo(data):
    photo = Photo.from_bytes(data, "image")
    return photo.exif, photo.decode_rgba(64), photo.decode_palette_indices(), photo.warnings


def create_png_chunk_target(chunk_type, content, encode=bytes):
    """Return a target that mutates one chunk's content, and gives the chunk a valid CRC."""

    def parse_mutation(mutated):
        chunk = chunk_type + encode(mutated)
        chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        return decode_photo(SMALL_PNG[:33] + chunk + SMALL_PNG[33:])

    return FuzzTarget(content, parse_mutation)


def create_image_targets():
    tags, exif = ExifTags.Base, Image.Exif()
    exif.update({tags.Make: "Nikon", tags.Orientation: 6, tags.PrimaryChromaticities: (0.6,) * 6})
    exif[ExifTags.IFD.Exif] = {tags.DateTimeOriginal: "2021:03:31", tags.ColorSpace: 0xFFFF}
    profile = build_icc_profile(ADOBE_RGB_PRIMARIES, ADOBE_GAMMA)
    chromaticities = np.array([31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000], ">u4")
    channels = SMALL_RGB.transpose(2, 0, 1)
    files = encode_all_formats() | {
        "exif.jpg": encode_with_pillow("JPEG", SMALL_RGB, exif=exif, progressive=True),
        "imagej.tif": encode_tiff(channels, imagej=True, metadata={"mode": "composite"}),
        "ome.tif": encode_tiff(
            channels, ome=True, photometric="minisblack", metadata={"UUID": "0"}
        ),
    }
    return {name: FuzzTarget(data, decode_photo) for name, data in files.items()} | {
        "eXIf": create_png_chunk_target(b"eXIf", exif.tobytes()[6:]),
        "iCCP": create_png_chunk_target(
            b"iCCP", profile, lambda data: b"a\0\0" + zlib.compress(data)
        ),
        "cHRM": create_png_chunk_target(b"cHRM", chromaticities.tobytes()),
        "cICP": create_png_chunk_target(b"cICP", bytes([12, 13, 0, 1])),
        "gAMA": create_png_chunk_target(b"gAMA", (100_000).to_bytes(4)),
    }


def create_setting_targets():
    def apply_overrides(text):
        return load_run_config("quick", None, parse_overrides(text.split())).to_toml()

    def load_study(path):
        return load_search_space(str(path), lambda values: load_run_config("quick", None, values))

    config = (
        "seed = 1\n[ladder]\nwidths = [8, 8, 8, 8]\n[on_atlas.ladder]\nbatch = 8\n[data]\n"
        'masks = "auto"\n[atlas]\nlandmarks = "a.tps"\n[calibration]\nstandard = "colorchecker"\n'
    )
    study = 'score = "mAP"\nladder.batch = [16]\nbackbone.name = ["ladder", "a/b"]\n'
    return {
        "--set": create_text_target(
            "workers=2 ladder.widths=8,8,8,8 on_atlas.ladder.batch=8 backbone.name=a "
            "labels.columns=a,b ladder.learning_rate=0.01",
            apply_overrides,
        ),
        "--config": create_file_target(
            "config.toml", config, lambda path: load_run_config("quick", path, {}).to_toml()
        ),
        "study": create_file_target("study.toml", study, load_study),
    }


def compare_dates(text):
    """Use `text` as the bound of a date filter, and as a value that a filter compares."""
    column = SegmentColumn(pa.chunked_array([[normalise_text(text), "2021-03-31 09:00Z"]]))
    for bound in (text, "2021-03-31T10:00Z", "2021-03-31 10:00:00"):
        [condition] = parse_conditions({"time": {">": bound}}, {"time": pa.string()}, ())
        with suppress(UserError):
            condition.compute_mask(column)


def create_argument_targets():
    load_model = cache(lambda: eyespot.load(STORED_DIRECTORY / "model"))

    query = cache(
        lambda: EmbeddedQuery.from_item(load_model().collection, load_model().collection.ids[0])
    )

    def search_where(where):
        return load_model().search(query(), 1, where=where)

    load_original = cache(
        lambda: load_original_photo(load_model(), "moth.png", None, NullProgress())
    )

    def search_json(text):
        try:
            where = dict(json.loads(text))
        except ValueError, TypeError:
            return None
        return search_where(where)

    def score_fitness(text):
        [landscape] = parse_landscapes(text, load_model())
        codes = np.zeros((1, 4, 10), np.float32)
        return landscape(load_model().decode(codes, alpha=True), codes)

    return {
        "--where": create_text_target(
            "site!=north year>=2001 colour=red brown_share<0.5",
            lambda text: search_where(text.split(" ")),
        ),
        "where JSON": create_text_target(
            '{"site": {"not": ["north"]}, "year": {">=": 2001}, "colour": ["red"], "band": null}',
            search_json,
        ),
        "--fitness": create_text_target(
            "a=colour:0.75,0,0/#ff4040 - 2*label:red + .5*trait:year", score_fitness
        ),
        "--where date": create_text_target("2021-03-31T10:00+02:00", compare_dates),
        "--fitness path": create_text_target("likeness:moth.png", score_fitness),
        "--scale number": create_text_target("12,5", parse_scale),
        "--scale ruler": create_text_target("ruler: 1/16 in", parse_scale),
        "--scale file": create_text_target("ppm", parse_scale),
        "--background": create_text_target("#e08000", lambda text: Look(background=text)),
        "--mix": create_text_target("z1,z3_7", lambda text: parse_code_indices(text.split(","))),
        "--trait": create_text_target(
            "brown_share=0.5x,1e-1", lambda text: build_trait_series(load_original(), text)
        ),
        "glob": create_text_target("images/{a..c}*.p[n]g", open_source),
    }


def create_manifest_target(name):
    """Return a target that replaces the model's file `name`, and then loads and uses the model."""
    path, original = Path("model", name), (STORED_DIRECTORY / "model" / name).read_bytes()

    def parse_mutation(mutated):
        path.write_bytes(mutated)
        try:
            model = eyespot.load("model")
            model.trait_store.load_config()
            query = EmbeddedQuery.from_item(model.collection, model.collection.ids[0])
            return model.collection.items, model.search(query, 1, with_labels=["red"])
        finally:
            path.write_bytes(original)

    return FuzzTarget(original, parse_mutation)


def create_state_targets():
    def check_stage(path):
        stage = StageOutput(path.parent, 1, {"seed": "0"})
        return stage.is_complete, stage.changed_inputs

    def resume_log(path):
        Path("log/rows").write_bytes(b"abc")
        with AppendLog(path.parent) as log:
            log.append_records(1, {"rows": b"d"})

    key = StageOutput(Path("stage"), 1, {"seed": "0"}).cache_key
    state = {"key": key, "version": 1, "inputs": {"seed": "0"}, "files": ["a"]}
    manifests = ["", "labels/", "traits/", "collection/3/", "collection/segments/2-1/"]
    names = [*(f"{directory}manifest.json" for directory in manifests), "collection/current"]
    return {name: create_manifest_target(name) for name in names} | {
        "stage state": create_file_target("stage/.stage.json", json.dumps(state), check_stage),
        "append log": create_file_target(
            f"log/{WORK_FILE_PREFIX}sizes.json", '[2, {"rows": 3}]', resume_log
        ),
        "output digests": create_file_target(
            "images/.digests",
            '{"a.png": "0f"}',
            lambda path: find_modified_files(path.parent, path.name, IMAGE_NAMES),
        ),
    }


TARGET_FACTORIES = {
    "tables": create_table_targets,
    "shards": create_shard_targets,
    "images": create_image_targets,
    "settings": create_setting_targets,
    "arguments": create_argument_targets,
    "state": create_state_targets,
}
