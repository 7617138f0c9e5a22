"""Define the complete configuration of a run and the values derived from it."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import Field, PrivateAttr
from pydantic.fields import FieldInfo

from catalog.calibration.settings import CalibrationSettings
from catalog.preprocessing.preprocessor import DataSettings
from catalog.registration.settings import AtlasSettings
from catalog.runtime.errors import UserError
from catalog.runtime.paths import expand_user
from catalog.runtime.settings import Settings
from catalog.sources.dataset import LabelSettings
from cluster.presets.initial_model import InitialModel
from cluster.presets.settings import ClusterSettings
from trainers.backbones.registry import EFFICIENTNET, is_hub_name
from trainers.backbones.settings import LADDER_BACKBONE, BackboneSettings
from trainers.gan.settings import GanSettings
from trainers.ladder.settings import LadderSettings
from trainers.segment.settings import SegmentSettings
from trainers.settings import LoopSettings
from trainers.wdvec.settings import TemplateSettings

CONFIG_FILE = "config.toml"
AUTO_GAN_SIZE = 48


class RunConfig(Settings):
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed of the validation split, the networks and the WDVec environments."""
    workers: int = Field(1, ge=1)
    """The number of training processes. They share the CPU cores, or use one GPU each."""
    labels: LabelSettings = LabelSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    data: DataSettings = DataSettings()
    segment: SegmentSettings = SegmentSettings()
    atlas: AtlasSettings = AtlasSettings()
    loop: LoopSettings = LoopSettings()
    gan: GanSettings = GanSettings()
    ladder: LadderSettings = LadderSettings()
    backbone: BackboneSettings = BackboneSettings()
    templates: TemplateSettings = TemplateSettings()
    cluster: ClusterSettings = ClusterSettings()
    _initial_model: InitialModel | None = PrivateAttr(None)
    _atlas_overrides: dict[str, dict[str, Any]] = PrivateAttr({})

    def apply_atlas_overrides(self, has_shared_markings: bool = False) -> RunConfig:
        """Return a copy with the `on_atlas` settings applied, for a fit that has learned an atlas.

        If the specimens share small markings, ladder.solver=auto may resolve to the closed form,
        whose codes predict measurements of those markings better than a trained ladder's.
        """
        overrides = self._atlas_overrides
        groups = {key: getattr(self, key).model_copy(update=overrides[key]) for key in overrides}
        ladder = groups.get("ladder", self.ladder)
        is_automatic = ladder.solver == "auto" and "steps" in overrides.get("ladder", {})
        prefers_closed_form = has_shared_markings and is_automatic and not ladder.init
        if ladder.linear_heads and (ladder.solver == "closed" or prefers_closed_form):
            groups["ladder"] = ladder.model_copy(update={"solver": "closed", "components": 0})
        config = self.model_copy(update=groups)
        config._atlas_overrides = {}
        return config

    def merge_stored_config(self, run_directory: Path) -> RunConfig:
        """Return this configuration with two defaults taken from the run's stored config.toml.

        A run without an atlas stays without one, and a run with gan.enabled=true keeps its GAN,
        unless this configuration explicitly requests otherwise.
        """
        if not (path := expand_user(run_directory) / CONFIG_FILE).is_file():
            return self
        stored, config, atlas = read_flat_toml(path), self, self.atlas
        if stored.get("gan.enabled") is True and "enabled" not in self.gan.model_fields_set:
            config = self.model_copy(update={"gan": self.gan.model_copy(update={"enabled": True})})
        is_requested = "enabled" in atlas.model_fields_set or atlas.landmarks or atlas.region
        return config if is_requested or stored.get("atlas.enabled") else config.disable_atlas()

    def disable_atlas(self) -> RunConfig:
        return self.model_copy(update={"atlas": self.atlas.model_copy(update={"enabled": False})})

    @property
    def is_atlas_enabled(self) -> bool:
        return self.atlas.enabled and self.ladder.enabled and self.data.align

    @property
    def is_pretraining_enabled(self) -> bool:
        """Whether the ladder is pretrained on GAN images, which must have the ladder's size."""
        is_requested = self.gan.enabled is True and self.ladder.pretrain_steps > 0
        return self.has_gan and is_requested and self.gan_size == self.ladder.size

    @property
    def gan_size(self) -> int:
        default_size = AUTO_GAN_SIZE if self.gan.enabled == "auto" else self.ladder.size
        return min(self.gan.size or default_size, self.ladder.size)

    @property
    def initial_model(self) -> InitialModel | None:
        """The model that ladder.init referred to when the configuration was loaded."""
        return self._initial_model

    @property
    def has_gan(self) -> bool:
        """Whether the GAN stage is enabled. `trains_gan` decides whether it runs."""
        return self.ladder.enabled and self.gan.enabled is not False

    def trains_gan(self, has_labels: bool) -> bool:
        """Return whether the GAN is trained. gan.enabled=auto skips it for labelled images."""
        return self.has_gan and (self.gan.enabled is True or not has_labels)

    @property
    def guide_network_name(self) -> str | None:
        """The pretrained network used for the ladder's guide loss and the GAN's metrics."""
        return (
            None
            if self.backbone.name == LADDER_BACKBONE
            else self.ladder.guide or self.backbone.name
        )

    @property
    def gan_feature_network_name(self) -> str | None:
        """The pretrained network whose features the GAN's discriminators see."""
        name, guide_name = self.gan.feature_network, self.guide_network_name
        if not self.gan.is_projected or name in ("", "none"):
            return None
        if name != "auto":
            return name
        return EFFICIENTNET if guide_name and is_hub_name(self.backbone.name) else guide_name

    @property
    def batch_sizes(self) -> dict[str, int]:
        """The batch sizes that are divided among the workers, by settings group."""
        is_active = {"templates": self.templates.solver == "sgd", "gan": self.has_gan}
        is_active["ladder"] = self.ladder.enabled
        return {group: getattr(self, group).batch for group in is_active if is_active[group]}

    @property
    def mask_path(self) -> Path | None:
        """The path of the user's masks, or None if data.masks is empty or `auto`."""
        return None if self.data.masks in ("", "auto") else expand_user(self.data.masks)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting's value by dotted name."""
        return dict(flatten_mapping(self.model_dump()))

    def to_toml(self, *excluded_names: str) -> str:
        """Return the settings as TOML, without the top-level keys in `excluded_names`."""
        overrides = (
            {"on_atlas": self._atlas_overrides}
            if self._atlas_overrides and self.is_atlas_enabled
            else {}
        )
        return tomli_w.dumps(self.model_dump(exclude=set(excluded_names)) | overrides)


def iter_setting_fields(
    settings_class: type[Settings] = RunConfig, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted name and the pydantic field of every setting."""
    for name, field in settings_class.model_fields.items():
        if isinstance(field.default, Settings):
            yield from iter_setting_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def read_flat_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's values by dotted name. Raise UserError if unreadable or invalid."""
    try:
        return dict(flatten_mapping(tomllib.loads(path.read_text("utf-8-sig"))))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def flatten_mapping(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `nested`."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
