"""Measure how well codes predict the satyrs' eyespots, and how well the decoder reconstructs them.

    python -m benchmarks.quality.satyrs data/satyrs --out runs/s --release runs/s-0.1.0

The model is `eyespot fit --masks auto`, whose atlas and codes use no column of the table. Each
baseline has 40 dimensions and is fitted on the same photographs. The affine images use the atlas's
masks, and its warps without the displacement field. Contact sheets of all segmented images and of
reconstructed test specimens are written to --out for visual inspection.
"""

import argparse
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA

from benchmarks.harness.marking_scores import (
    compute_interior_detail_score,
    compute_trait_r2,
    read_eyespot_traits,
)
from benchmarks.harness.results import write_results
from benchmarks.harness.timed_fit import run_timed_fit
from catalog.images.codec import Photo, encode_image, resize_image
from catalog.images.frames import FrameSize
from catalog.images.pixels import (
    composite_on_white,
    composite_uint8_on_white,
    float_to_uint8,
    tile_images,
    uint8_to_float,
)
from catalog.labels.items import TEST
from catalog.preprocessing.dataset import PreprocessedDataset
from catalog.preprocessing.views import LADDER_VIEW
from catalog.registration.registrar import RegisteredPhoto
from catalog.runtime.errors import DoubtfulImage, UnreadableImageError
from catalog.runtime.resources import map_threaded
from serving.model.model import Model
from studies.statistics.detail import (
    compute_detail_score,
    compute_interior_mask,
    extract_detail_band,
)
from studies.statistics.scores import PixelPca
from trainers.backbones.registry import find_backbone
from trainers.ladder.blocks.linear import LinearDecoder, LinearEncoder, composite_log_planes

MethodOutput = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
"""Every specimen's codes, its (h, w, 4) uint8 image, and its reconstruction on white."""
FOLD_SEED_COUNT, SHARPNESS_COUNT, IMAGES_PER_SHEET = 5, 40, 120
DUPLICATE_DISTANCE_RATIO = 0.45
"""The maximum distance between duplicates, relative to the median nearest-neighbour distance."""


@torch.no_grad()
def fit_linear_heads(images: np.ndarray, train_mask: np.ndarray) -> MethodOutput:
    rgba = uint8_to_float(images)
    planes = torch.from_numpy(np.concatenate([composite_on_white(rgba), rgba[..., 3:]], -1))
    planes = planes.permute(0, 3, 1, 2)
    batches = torch.cat([planes[train_mask], planes[train_mask].flip(-1)]).split(32)
    encoder, decoder = LinearEncoder(images.shape[1:3]), LinearDecoder(images.shape[1:3])
    encoder.fit_components(batches.__iter__)
    decoder.fit_least_squares(batches.__iter__, encoder)
    codes = [encoder(batch[:, :3]) for batch in planes.split(32)]
    decoded = torch.cat(
        [composite_log_planes(decoder(batch))[:, :3].clamp(0, 1) for batch in codes]
    )
    return torch.cat(codes).numpy(), images, decoded.permute(0, 2, 3, 1).numpy()


def fit_pixel_pca(images: np.ndarray, train_mask: np.ndarray) -> MethodOutput:
    pixels = composite_on_white(uint8_to_float(images))
    pca = PixelPca(pixels[train_mask])
    return pca.encode_images(pixels), images, pca.reconstruct_images(pixels)


def fit_detail_band_pca(images: np.ndarray, train_mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the codes and the test detail score of a PCA of the detail band.

    It models only the band that is scored, so its score is an upper bound for linear methods.
    """
    bands = extract_detail_band(composite_on_white(uint8_to_float(images)))
    interior = compute_interior_mask(images[..., 3] / 255)
    mean = (bands * interior)[train_mask].sum(0) / (interior[train_mask].sum(0) + 1e-6)
    rows = ((bands - mean) * interior).reshape(len(bands), -1).astype(np.float32)
    pca = PCA(40, random_state=0).fit(rows[train_mask])
    codes = pca.transform(rows)
    errors = (rows - pca.inverse_transform(codes)).reshape(bands.shape) * interior
    total_energy = np.square(bands * interior)[~train_mask].sum()
    return codes, 1 - np.square(errors[~train_mask]).sum() / total_energy


@torch.no_grad()
def fit_dino_pca(images: np.ndarray, train_mask: np.ndarray) -> MethodOutput:
    network = find_backbone("facebook/dinov2-small", "").load_network()
    resized_images = np.stack(
        [composite_uint8_on_white(resize_image(image, 196, 266)) for image in images]
    )
    batches = torch.from_numpy(uint8_to_float(resized_images)).permute(0, 3, 1, 2).split(8)
    tokens = torch.cat([network(batch)[-1][:, 0] for batch in batches]).numpy()
    return PCA(40, random_state=0).fit(tokens[train_mask]).transform(tokens), None, None


def score_method(name: str, output: MethodOutput, traits: dict, test_mask: np.ndarray) -> dict:
    """Return the trait R² of `output`, and its detail scores if it has reconstructions."""
    (codes, images, reconstructions), row = output, {"method": name}
    for trait in ("elongation", "area"):
        r2_scores = [
            compute_trait_r2(codes, traits[trait], traits["taxon"], seed=seed)
            for seed in range(FOLD_SEED_COUNT)
        ]
        row[trait], row[f"{trait}_within"] = np.mean(r2_scores, 0)
    if images is not None and reconstructions is not None:
        score_inputs = (
            composite_on_white(uint8_to_float(images[test_mask])),
            reconstructions[test_mask],
            images[test_mask, ..., 3] / 255,
        )
        row |= {
            "detail": compute_detail_score(*score_inputs),
            "detail_off_the_edge": compute_interior_detail_score(*score_inputs),
        }
    return row


def perturb_photo(path: Path, kind: str, rng: np.random.Generator) -> bytes:
    """Return the photograph as a JPEG, rotated, rescaled or relit at random according to `kind`."""
    image = Image.open(path).convert("RGB")
    if kind == "turned":
        pixels = np.array(image)
        background = tuple(np.median([*pixels[0], *pixels[-1]], 0).astype(int).tolist())
        angle = rng.uniform(10, 350)
        image = image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=background)
    if kind == "rescaled":
        scale = rng.uniform(0.4, 0.8)
        image = image.resize([round(scale * side) for side in image.size])
    gains = rng.uniform(0.7, 1.15) * rng.uniform(0.88, 1.12, 3) if kind == "relit" else 1
    return encode_image(float_to_uint8(np.array(image) / 255 * gains), ".jpg[Q=90]")


def find_duplicates(codes: np.ndarray, files: list[str]) -> list[tuple[str, str]]:
    """Return file pairs that are probably two photographs of one specimen; see twins.png."""
    distances = squareform(pdist(codes.reshape(len(codes), -1))) + np.diag([np.inf] * len(codes))
    is_close = np.triu(distances < DUPLICATE_DISTANCE_RATIO * np.median(distances.min(1)))
    return [(files[first], files[second]) for first, second in np.argwhere(is_close)]


def measure_self_retrieval(
    model: Model, image_directory: Path, files: list[str], duplicates: list[tuple[str, str]]
) -> dict[str, float]:
    """Return top-1 accuracy for perturbed `files`, without and with credit for `duplicates`."""

    def find_top_hit(query: bytes) -> str:
        try:
            return model.search(query, 1)[0].file
        except UnreadableImageError:
            return ""

    rng, accuracies = np.random.default_rng(0), {}
    for kind in ("turned", "rescaled", "relit"):
        hits = map_threaded(
            find_top_hit, [perturb_photo(image_directory / file, kind, rng) for file in files]
        )
        pairs = [*zip(files, hits, strict=True)]
        accuracies[kind] = np.mean([expected == hit for expected, hit in pairs])
        is_duplicate = [pair in duplicates or pair[::-1] in duplicates for pair in pairs]
        accuracies[f"{kind}_or_its_twin"] = accuracies[kind] + np.mean(is_duplicate)
    return accuracies


def compute_sharpness(registered: RegisteredPhoto, rectified: np.ndarray) -> float:
    """Return the fine contrast of `rectified` relative to a Lanczos resize of its photograph."""

    def compute_fine_contrast(rgba: np.ndarray) -> float:
        lightness = np.log(uint8_to_float(rgba[..., :3]) + 0.03).mean(-1)
        return ndimage.laplace(lightness)[ndimage.binary_erosion(rgba[..., 3] > 127, None, 4)].std()

    alpha = registered.registration.alpha
    scale = (rectified[..., 3].sum() / alpha.sum()) ** 0.5
    size = round(alpha.shape[1] * scale), round(alpha.shape[0] * scale)
    planes = (registered.photo.decode_rgba()[..., :3], alpha)
    resized_planes = [
        Image.fromarray(plane).resize(size, Image.Resampling.LANCZOS) for plane in planes
    ]
    return compute_fine_contrast(rectified) / compute_fine_contrast(np.dstack(resized_planes))


def write_contact_sheets(
    run_directory: Path,
    registered_photos: list[RegisteredPhoto],
    originals: np.ndarray,
    reconstructions: np.ndarray,
) -> None:
    thumbnails = np.stack(
        [
            composite_uint8_on_white(resize_image(registered.segmented_image, 110, 160))
            for registered in registered_photos
        ]
    )
    for start in range(0, len(thumbnails), IMAGES_PER_SHEET):
        sheet = tile_images(thumbnails[start : start + IMAGES_PER_SHEET], 12)
        (run_directory / f"cut-outs-{start // IMAGES_PER_SHEET + 1}.png").write_bytes(
            encode_image(sheet)
        )
    pairs = np.stack([originals, reconstructions])[
        :, np.linspace(0, len(originals) - 1, 18, dtype=int)
    ]
    pairs = pairs.reshape(2, 3, 6, *originals.shape[1:]).swapaxes(0, 1)
    (run_directory / "redrawn.png").write_bytes(
        encode_image(tile_images(float_to_uint8(pairs.reshape(-1, *originals.shape[1:])), 6))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the run directory")
    parser.add_argument("--release", type=Path, help="a run of the same fit by Eyespot 0.1.0")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DoubtfulImage)
    run_directory = arguments.out
    image_directory = arguments.data / "images"
    table_path = arguments.data / "labels.csv"
    flags = [f"--labels={table_path}", "--label-column=taxon", "--masks=auto"]
    fit_metrics, model = run_timed_fit(image_directory, run_directory, *flags), Model(run_directory)
    collection = model.collection
    registrar = model.inference.require_atlas().registrar
    frame = model.require_ladder()
    files, test_mask = collection.items.files, collection.items.split == TEST
    traits, codes = read_eyespot_traits(table_path, files), np.array(collection.arrays["codes"])

    start_time = time.process_time()
    for file in files[:10]:
        model.encode(image_directory / file)
    fit_metrics["seconds_to_encode"] = (time.process_time() - start_time) / 10

    rectified = np.array(PreprocessedDataset(run_directory / "pack").open_pixels(LADDER_VIEW))
    reconstructions = model.decode(codes)
    registered_photos = [
        *map_threaded(
            lambda file: registrar.register_photo(Photo.from_path(image_directory / file)), files
        )
    ]
    write_contact_sheets(
        run_directory,
        registered_photos,
        composite_on_white(uint8_to_float(rectified[test_mask])),
        reconstructions[test_mask],
    )

    def rectify_affine(registered: RegisteredPhoto) -> np.ndarray:
        warp = replace(
            registered.registration.warp, displacement=0 * registered.registration.warp.displacement
        )
        return registrar.rectify_photo(
            replace(registered, registration=replace(registered.registration, warp=warp)),
            FrameSize(*frame),
        )

    affine_images = np.stack([*map_threaded(rectify_affine, registered_photos)])
    band_codes, band_detail = fit_detail_band_pca(rectified, ~test_mask)
    outputs = {
        "Eyespot": (codes, rectified, reconstructions),
        "affine, the same linear heads": fit_linear_heads(affine_images, ~test_mask),
        "atlas, PCA of pixels": fit_pixel_pca(rectified, ~test_mask),
        "atlas, PCA of the fine band": (band_codes, None, None),
        "affine, PCA of DINOv2's class token": fit_dino_pca(affine_images, ~test_mask),
    }
    rows = [score_method(name, output, traits, test_mask) for name, output in outputs.items()]
    rows[3]["detail"] = band_detail
    test_files = [file for file, is_test in zip(files, test_mask, strict=True) if is_test]
    duplicates = find_duplicates(codes, files)
    if duplicate_images := [
        composite_uint8_on_white(rectified[files.index(file)])
        for pair in duplicates
        for file in pair
    ]:
        (run_directory / "twins.png").write_bytes(
            encode_image(tile_images(np.stack(duplicate_images), 8))
        )
    rows[0] |= (
        measure_self_retrieval(model, image_directory, test_files, duplicates)
        | fit_metrics
        | {"twins": len(duplicates)}
    )
    rows[0] |= {
        "picture": "{1} × {0}".format(*frame),
        "sharpness": np.median(
            [*map(compute_sharpness, registered_photos[:SHARPNESS_COUNT], rectified, strict=False)]
        ),
        "left_out": len(list(image_directory.iterdir())) - len(files),
        "mirrored": sum(registered.registration.pose.mirrored for registered in registered_photos),
    }
    if arguments.release:
        release_model = Model(arguments.release)
        release_collection = release_model.collection
        release_codes = release_collection.arrays["codes"][
            [release_collection.items.files.index(file) for file in files]
        ]
        row = score_method("release 0.1.0", (release_codes, None, None), traits, test_mask)
        row["mirrored"] = round(release_collection.entries["specimen_mirrored"].to_numpy().sum())
        row["picture"] = "{1} × {0}".format(*release_model.require_ladder())
        rows.append(
            row | measure_self_retrieval(release_model, image_directory, test_files, duplicates)
        )
    write_results("satyrs", rows)


if __name__ == "__main__":
    main()
