"""Generate settings.md from the settings' definitions and the presets."""

import json

from cluster.presets.config import iter_setting_fields
from cluster.presets.loader import load_run_config

PRESETS = ("quick", "standard", "gpu", "paper")
INTRODUCTION = """\
# Settings

A fit reads its settings from `--preset`, then `--config FILE`, then `--set KEY=VALUE` and the other
flags; later sources override earlier ones. The result is written to `RUN/config.toml`, which
`--config` also accepts.

| preset | description |
|---|---|
| `quick` | the default, for initial exploration |
| `standard` | a GAN, a wider ladder, more steps and DINOv2-small; see the \
[benchmarks](benchmarks.md) |
| `gpu` | larger still, for about 15 minutes on one GPU. It has been rehearsed only on a CPU, so \
its time and quality are unmeasured |
| `paper` | both methods as [published](methods.md), for a GPU. At full size it has only been run \
for [step timings](benchmarks.md#gpu-training), with random VGG-16 weights |

An empty cell has the same value as `quick`.

| setting | `quick` | `standard` | `gpu` | `paper` | description |
|---|---|---|---|---|---|
"""
ATLAS_INTRODUCTION = """
## On an atlas

If a fit learns [an atlas](preprocessing.md#the-atlas), these values replace the defaults above;
settings that you set explicitly are unchanged. A config file sets them in the tables
`[on_atlas.ladder]` and `[on_atlas.gan]`. If the specimens share small markings,
`ladder.solver=auto` fits the linear heads in closed form, and the training settings have no effect.

| setting | `quick` | `standard` | `gpu` |
|---|---|---|---|
"""


def render_page() -> str:
    configs = [load_run_config(preset, None, {}) for preset in PRESETS]
    defaults = [config.to_flat_dict() for config in configs]
    atlas_defaults = [config.apply_atlas_overrides().to_flat_dict() for config in configs[:3]]
    rows, atlas_rows = "", ""
    for key, field in iter_setting_fields():
        cells, atlas_cells = _format_values(key, defaults), _format_values(key, atlas_defaults)
        overrides = ["" if cell == cells[0] else cell for cell in cells[1:]]
        description = " ".join((field.description or "").split())
        rows += _format_row(key, cells[0], *overrides, description)
        if atlas_cells != cells[:3]:
            atlas_rows += _format_row(key, *atlas_cells)
    return INTRODUCTION + rows + ATLAS_INTRODUCTION + atlas_rows


def _format_values(key: str, presets: list[dict[str, object]]) -> list[str]:
    return [f"`{json.dumps(preset[key])}`" for preset in presets]


def _format_row(key: str, *cells: str) -> str:
    return f"| `{key}` | {' | '.join(cells)} |\n"
