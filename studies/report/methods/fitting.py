"""Describe how a model was fitted, and how that departs from DHRL as published."""

from collections.abc import Iterator, Mapping
from typing import Any

from catalog.calibration.correction import MIN_PATCHES_FOR_CHANNEL_MIXING
from catalog.labels.items import TEST, TRAIN, VALIDATION
from studies.report.blocks import format_count
from studies.report.inputs import ReportInputs

FlatSettings = Mapping[str, Any]
PAPER_PIXELS = 256 * 256
_DEPARTURES_IF_ENABLED = {
    "ladder.detail_weight": "a loss on fine markings",
    "ladder.scale_weight": "a loss that confines each level to its spatial scale",
    "ladder.recombined": "training images recombined from two specimens",
    "ladder.mirror": "mirror images, if the collection was symmetric",
}
_DEPARTURES_IF_DISABLED = {
    "ladder.perceptual_weight": "no perceptual loss",
    "ladder.salt_and_pepper": "no salt-and-pepper noise",
    "ladder.code_noise": "no noise in the codes",
}


def describe_fit(inputs: ReportInputs) -> Iterator[str]:
    """Yield sentences on the data splits, preprocessing, GAN, ladder and label templates."""
    history = inputs.training_history
    settings: FlatSettings = history.settings if history else {}
    yield f"Images were analysed with Eyespot {inputs.eyespot_version}."
    if history:
        counts = {split: history.splits.get(split, 0) for split in (TRAIN, VALIDATION, TEST)}
        yield (
            f"The model was fitted with seed {settings.get('seed')} on "
            f"{format_count(counts[TRAIN], 'image')}, with {counts[VALIDATION]:,} more held out "
            "for validation" + (f" and {counts[TEST]:,} for testing." if counts[TEST] else ".")
        )
        if history.skipped:
            yield f"The fit excluded {format_count(len(history.skipped), 'unusable file')}."
    yield from _describe_preprocessing(inputs, settings)
    if inputs.generator and inputs.generator.is_gan:
        purpose = "generate images" + " for pretraining" * bool(
            inputs.generator.pretraining_summary
        )
        if history and history.labels_from_gan:
            purpose += ", and to divide the images into classes"
        yield (
            f"An InfoGAN (Chen et al. 2016) with {inputs.generator.category_count} categories was "
            f"trained{_format_steps(settings, 'gan.steps')} to {purpose}."
        )
        if settings.get("gan.architecture") == "projected":
            yield (
                "Its design followed Projected GAN (Sauer et al. 2021), and its generator was also "
                "trained to reconstruct real images."
            )
    if inputs.preprocessor.plan.ladder_frame:
        yield from _describe_ladder(inputs, settings)
    if inputs.class_distances and inputs.backbone:
        columns = ", ".join(f"“{column.name}”" for column in inputs.items.labels.columns)
        yield (
            f"Templates of {format_count(len(inputs.class_distances.labels), 'label')} ({columns}) "
            f"were fitted following WDVec, on features of the backbone “{inputs.backbone.name}”."
        )


def _describe_preprocessing(inputs: ReportInputs, settings: FlatSettings) -> Iterator[str]:
    preprocessor, plan = inputs.preprocessor, inputs.preprocessor.plan
    if standard := preprocessor.calibrator.standard:
        source = f"{len(standard.colours)} known patches" if standard.colours else "a ColorChecker"
        method = "root-polynomial regression (Finlayson et al. 2015)"
        if 0 < len(standard.colours) < MIN_PATCHES_FOR_CHANNEL_MIXING:
            method = "a gain for each channel"
        yield f"Colours were corrected in linear light from {source}, by {method}."
    if preprocessor.calibrator.each_object:
        yield "Each object in a photograph was treated as a separate image."
    mask_clause = ", as learned from masks," * (settings.get("data.masks", "") not in ("", "auto"))
    segmentation = f"Specimens were segmented from their background{mask_clause}"
    if not preprocessor.registrar:
        if plan.cut:
            yield f"{segmentation}{' and aligned' * bool(plan.reference)}.".replace(",.", ".")
        return
    atlas, cues = preprocessor.registrar.value.atlas, "outlines and colours"
    if atlas.uses_features:
        name = settings.get("atlas.backbone", "a network")
        cues += ", and from features of " + (
            "DINOv2 (Oquab et al. 2023)" if name == "auto" else name
        )
    yield (
        f"{segmentation} and registered to a common atlas, learned by congealing "
        f"(Learned-Miller 2006) with {atlas.metadata.freedom} warps from {cues}"
        + ", with supplied landmarks" * bool(settings.get("atlas.landmarks"))
        + f". Shape was described by {len(plan.shape_names)} principal components of the warps."
    )
    if settings.get("atlas.region"):
        yield "Only one region of the atlas was analysed."
    if atlas.metadata.remove_light:
        yield "Each specimen's mean colour was scaled to that of the collection."


def _describe_ladder(inputs: ReportInputs, settings: FlatSettings) -> Iterator[str]:
    frame, generator = inputs.preprocessor.plan.ladder_frame, inputs.generator
    assert frame
    yield (
        f"Each image was reduced to {frame.width} × {frame.height} pixels and described, without "
        "its labels, by four levels of ten codes, following DHRL (Etheredge et al. 2020)."
    )
    has_heads = bool(settings.get("ladder.linear_heads"))
    is_trained = not (has_heads and settings.get("ladder.solver") == "closed")
    if settings.get("ladder.init"):
        yield f"Training started from the earlier model “{settings['ladder.init']}”."
    elif has_heads and (component_count := settings.get("ladder.components")):
        yield (
            f"The codes were initialised by multilayer perceptrons trained on the images' first "
            f"{component_count} principal components."
        )
    elif has_heads:
        yield (
            f"Each level {'was initialised as' if is_trained else 'consisted of'} the weighted "
            "principal components of one band of spatial frequencies of the log image."
        )
    if generator and (summary := generator.pretraining_summary):
        steps = _format_steps(settings, "ladder.pretrain_steps")
        yield f"A ladder autoencoder was pretrained{steps} on the GAN's images. {summary}"
    if is_trained:
        yield (
            "A ladder autoencoder (Zhao et al. 2017) with an MMD penalty (Gretton et al. 2007) was "
            f"trained{_format_steps(settings, 'ladder.steps')} on the real images."
        )
    departures = "; ".join(_describe_departures(inputs, settings, is_trained))
    yield f"The departures from DHRL as published were: {departures}."


def _describe_departures(
    inputs: ReportInputs, settings: FlatSettings, is_trained: bool
) -> Iterator[str]:
    """Yield a phrase for each departure from DHRL. `is_trained` is False for a closed-form fit."""
    frame, generator = inputs.preprocessor.plan.ladder_frame, inputs.generator
    assert frame
    if inputs.preprocessor.registrar:
        yield "the atlas"
    if abs(frame.width * frame.height / PAPER_PIXELS - 1) > 0.1:
        yield f"{frame.width} × {frame.height} pixels instead of 256 × 256"
    if not (generator and generator.is_pretraining_kept):
        yield "no pretraining on generated images in the final model"
    elif settings.get("gan.augment"):
        yield "augmented images for the GAN's discriminator"
    if not is_trained:
        yield "linear components instead of a trained ladder network"
    elif history := inputs.training_history:
        yield from _describe_training_departures(
            settings, history.splits.get(TRAIN, 0), history.curves
        )
    yield "each level rotated after fitting, and its codes ordered by their effect"


def _describe_training_departures(
    settings: FlatSettings, image_count: int, curves: Mapping[str, list]
) -> Iterator[str]:
    if settings.get("ladder.linear_heads"):
        yield (
            "multilayer perceptrons on principal components, to which convolutions add a residual"
            if settings.get("ladder.components")
            else "a linear map to and from each level's frequency band"
        )
    if settings.get("ladder.blocks") == "slim":
        yield "one convolution per level instead of four"
    if settings.get("ladder.optimiser") == "muon":
        yield "the Muon optimiser (Jordan et al. 2024) for weight matrices"
    yield from (text for name, text in _DEPARTURES_IF_ENABLED.items() if settings.get(name))
    # Read the curves, because the guide loss has a weight even if there is no guide network.
    if any(entry.get("guide") or entry.get("likeness") for entry in curves.get("finetune", [])):
        yield "a loss that makes the codes preserve a guide network's nearest neighbours"
    if image_count < settings.get("ladder.augment_below", 0):
        yield "shape and colour augmentation of the training images"
    yield from (text for name, text in _DEPARTURES_IF_DISABLED.items() if not settings.get(name))


def _format_steps(settings: FlatSettings, name: str) -> str:
    """Return " for N steps", where N is the setting `name`, or "" if it was not recorded."""
    return f" for {format_count(settings[name], 'step')}" if name in settings else ""
