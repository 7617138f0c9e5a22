"""Pretrain the ladder on GAN images, test whether that helps, and fine-tune it."""

from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from catalog.labels.items import TRAIN, VALIDATION
from cluster.pipeline.context import FitContext
from cluster.pipeline.stages.dhrl import (
    DhrlStage,
    create_square_canvas,
    get_canvas,
    get_split_images,
)
from cluster.pipeline.stages.gan import GenerateStage
from cluster.presets.config import RunConfig
from trainers import costs
from trainers.backbones.registry import find_backbone
from trainers.ladder.cost import estimate_ladder_step_cost
from trainers.ladder.job import LadderJob, get_validation_psnr, select_best_trial
from trainers.ladder.networks import LadderAutoencoder
from trainers.ladder.perceptual import PerceptualLoss
from trainers.ladder.postprocess.export import load_ladder

TRIAL_STAGES = ("trial-dhrl", "trial-real")
_STEP_SETTINGS = ("ladder.steps", "ladder.pretrain_steps", "ladder.trial_steps")
# Cached, because four stages train the same ladder and counting its FLOPs takes a second.
_get_step_cost = cache(estimate_ladder_step_cost)


def get_guide_stage_name(config: RunConfig) -> str | None:
    """Return the stage whose features the ladder's guide loss uses, or None without that loss."""
    if not (config.ladder.enabled and config.ladder.guide_weight and config.guide_network_name):
        return None
    return "features" if config.guide_network_name == config.backbone.name else "guide"


class _LadderStage(DhrlStage):
    """Trains the ladder, by default on real images from random weights or those of ladder.init."""

    version = 2
    setting_names = ("ladder", "seed", "loop.precision")
    settings_group, width_setting = "ladder", "ladder.widths"
    step_setting_names: tuple[str, ...]
    """The settings whose values sum to its step count."""
    extra_dependencies: tuple[str, ...] = ()
    uses_guide = True

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        ladder, values = config.ladder, config.to_flat_dict()
        self.guide_stage_name = get_guide_stage_name(config) if self.uses_guide else None
        self.dependencies = (
            "pack",
            *self.extra_dependencies,
            *([self.guide_stage_name] if self.guide_stage_name else []),
        )
        self.steps = sum(values[name] for name in self.step_setting_names)
        unused_steps = (name for name in _STEP_SETTINGS if name not in self.step_setting_names)
        self.ignored_setting_names = ("ladder.init", "ladder.solver", *unused_steps)
        if not ladder.uses_components:
            self.ignored_setting_names += ("ladder.components",)
        if ladder.perceptual_weight:
            self.networks = (find_backbone(ladder.perceptual_network, "ladder.perceptual_network"),)

    @cached_property
    def step_cost(self) -> costs.StepCost:
        return _get_step_cost(self.config.ladder, create_square_canvas(self.views[self.view_name]))

    def get_cache_inputs(self, fit: FitContext) -> dict[str, object]:
        initial_model = self.config.initial_model
        return super().get_cache_inputs(fit) | {
            "ladder.init": initial_model.checksum if initial_model else None
        }

    def create_job(self, fit: FitContext) -> LadderJob:
        model, weights, guide = self.config.initial_model, fit.weight_cache, self.guide_stage_name
        guide_directory = fit.get_stage_directory(guide) if guide else None
        return LadderJob(
            **self.get_common_job_fields(fit),
            settings=self.config.ladder,
            training=get_split_images(fit, TRAIN),
            validation=get_split_images(fit, VALIDATION),
            initial_checkpoint=weights.share_path(model.weights_path) if model else None,
            guide_features_path=guide_directory and guide_directory / "guide_features.npy",
            perceptual_backbone=weights.share_backbone(self.networks[0]) if self.networks else None,
        )


class PretrainStage(_LadderStage):
    """Trains the ladder on images that the GAN generated."""

    name, extra_dependencies = "pretrain", ("generate",)
    step_setting_names = ("ladder.pretrain_steps",)
    uses_guide = False

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.is_pretraining_enabled

    def create_job(self, fit: FitContext) -> LadderJob:
        job = super().create_job(fit)
        return replace(
            job,
            training=GenerateStage(self.config).create_job(fit).generated_images,
            real_images=job.training,
        )


class _TrialStage(_LadderStage):
    """The base class of the two short runs that decide whether pretraining is kept."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled = config.is_pretraining_enabled and config.ladder.trial_steps > 0


class PretrainedTrialStage(_TrialStage):
    """Continues the pretrained ladder on real images for ladder.trial_steps."""

    name, extra_dependencies = TRIAL_STAGES[0], ("pretrain",)
    step_setting_names = ("ladder.trial_steps",)

    def create_job(self, fit: FitContext) -> LadderJob:
        checkpoint = fit.get_training_log("pretrain").checkpoint_path
        return replace(super().create_job(fit), initial_checkpoint=checkpoint)


class RealTrialStage(_TrialStage):
    """Trains on real images only, for as many steps as pretraining and its trial together."""

    name, step_setting_names = TRIAL_STAGES[1], ("ladder.pretrain_steps", "ladder.trial_steps")


class FinetuneStage(_LadderStage):
    """Trains the final ladder on real images, starting from the better trial if there are any."""

    name, extra_dependencies = "finetune", ("pretrain", *TRIAL_STAGES)
    step_setting_names = ("ladder.steps",)

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.is_enabled, self.steps = config.ladder.enabled, config.ladder.finetune_steps

    @property
    def setting_values(self) -> dict[str, Any]:
        """ladder.solver affects the output, and so the cache key, only through the step count."""
        return super().setting_values | {"ladder.steps": self.steps}

    def create_job(self, fit: FitContext) -> LadderJob:
        job = super().create_job(fit)
        if job.perceptual_backbone:
            # Constructed only to reject an unsuitable network before training starts.
            PerceptualLoss(job.perceptual_backbone)
        if TRIAL_STAGES[0] in fit.stage_outputs:
            return replace(job, trial_logs=tuple(map(fit.get_training_log, TRIAL_STAGES)))
        if "pretrain" in fit.stage_outputs:
            return replace(job, initial_checkpoint=fit.get_training_log("pretrain").checkpoint_path)
        return job

    def runs_on_workers(self, fit: FitContext) -> bool:
        """Return False for a local closed-form fit, which is much faster than starting Ray."""
        return not self.config.ladder.is_closed_form or fit.executor.is_remote

    def after_run(self, fit: FitContext, directory: Path) -> None:
        if summary := describe_pretraining_result(fit):
            fit.progress.log_message(summary)
        if self.config.ladder.is_closed_form:
            fit.progress.log_message(
                "ladder.solver=closed: the ladder's linear heads were fitted in closed form and "
                "not trained, which best preserves small markings in the codes. "
                "--set ladder.solver=sgd gives closer reconstructions."
            )


def load_finetuned_ladder(fit: FitContext) -> LadderAutoencoder:
    return load_ladder(
        fit.get_training_log("finetune").checkpoint_path, fit.config.ladder, get_canvas(fit)
    )


def describe_pretraining_result(fit: FitContext) -> str:
    """Return whether pretraining was kept and why, or "" if there was no pretraining.

    The text is stored in the manifest, and the report searches it for "was kept".
    """
    if "pretrain" not in fit.stage_outputs:
        return ""
    if TRIAL_STAGES[0] not in fit.stage_outputs:
        return "Pretraining on the GAN was kept without a trial."
    pretrained_log, real_log = logs = tuple(map(fit.get_training_log, TRIAL_STAGES))
    decision = "kept" if select_best_trial(logs) == pretrained_log else "dropped"
    return (
        f"Pretraining on the GAN was {decision}: "
        f"after {real_log.read_entries()[-1]['step']:,} steps, validation PSNR was "
        f"{get_validation_psnr(pretrained_log):.2f} dB with it and "
        f"{get_validation_psnr(real_log):.2f} dB on real images alone."
    )
