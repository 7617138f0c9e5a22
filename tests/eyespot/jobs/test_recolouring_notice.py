"""Outputs state that specimens are recoloured if, and only if, the model's atlas recolours them."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from fastapi.testclient import TestClient

from catalog.images.codec import Photo
from catalog.runtime.progress import NullProgress
from eyespot.jobs.report import write_model_report
from serving.application import create_app
from serving.model.model import Model
from studies.report.blocks import FigureBlock, TableBlock, TableData, TabsBlock
from studies.report.context import ReportOptions
from studies.report.figures.image_grid import render_image_grid
from studies.report.figures.style import create_figure, render_svg
from studies.report.page import add_caption_notice
from studies.stimuli.render import CONTACT_SHEET_FILE, render
from studies.stimuli.series import StimulusSeries
from studies.stimuli.trait_edits import build_original_series

MODEL_DIRECTORY = Path(__file__).parents[2] / "format" / "2" / "model"
NOTICE = "The model recolours specimens (atlas.remove_light)."


def load_model(directory, remove_light):
    model = Model(shutil.copytree(MODEL_DIRECTORY, directory / "model"))
    registrar = model.preprocessor.registrar
    atlas = registrar.value.atlas
    atlas = replace(
        atlas, metadata=atlas.metadata.model_copy(update={"remove_light": remove_light})
    )
    registrar.set_value(replace(registrar.value, atlas=atlas))
    return model


def test_notice_is_added_to_captions_and_svgs_inside_tabs():
    data, grid_svg = (
        TableData([], []),
        render_image_grid(np.zeros((1, 1, 8, 8, 3), np.uint8), [], []),
    )
    figures = [FigureBlock("", "A.", svg, data) for svg in (grid_svg, render_svg(create_figure(2)))]
    tabs = TabsBlock([("tab", [TableBlock("", "", data), *figures])])
    [(_, (table, *labelled_figures))] = add_caption_notice(tabs, NOTICE).panels
    assert table.caption == NOTICE
    for figure, labelled_figure in zip(figures, labelled_figures, strict=True):
        assert labelled_figure.caption == f"A. {NOTICE}"
        root = ElementTree.fromstring(labelled_figure.svg)
        old_height = float(ElementTree.fromstring(figure.svg).get("viewBox").split()[3])
        assert root[-1].text == NOTICE
        assert old_height < float(root[-1].get("y")) < float(root.get("viewBox").split()[3])


def test_model_info_and_stimulus_sheet_have_notice_only_if_recoloured(tmp_path):
    notices, sheet_heights = [], []
    for remove_light in (False, True):
        directory = tmp_path / str(remove_light)
        model = load_model(directory, remove_light)
        with TestClient(create_app(model), "http://localhost") as client:
            notices.append(client.get("/v1/model").json()["recolouring_notice"])
        render(model, [StimulusSeries("mean", np.zeros((1, 4, 10)))], directory / "stimuli")
        sheet_heights.append(Photo.from_path(directory / "stimuli" / CONTACT_SHEET_FILE).height)
    assert notices == ["", NOTICE]
    assert sheet_heights[1] > sheet_heights[0]


def test_sheet_of_photographs_has_no_notice(tmp_path):
    model, heights = load_model(tmp_path, True), []
    specimen = SimpleNamespace(rgb=None)
    original = SimpleNamespace(
        name="a.png",
        measurement=SimpleNamespace(specimen=specimen),
        compose_image=lambda *_: np.full((32, 32, 4), 255, np.uint8),
        compute_px_per_mm=lambda _: None,
    )
    for on_photograph in (False, True):
        render(model, [build_original_series(original, on_photograph, "a")], tmp_path / "stimuli")
        heights.append(Photo.from_path(tmp_path / "stimuli" / CONTACT_SHEET_FILE).height)
    assert heights[1] < heights[0]


@pytest.mark.long
@pytest.mark.parametrize("remove_light", [False, True])
def test_report_labels_recoloured_figures(remove_light, tmp_path):
    model, directory = load_model(tmp_path, remove_light), tmp_path / "report"
    write_model_report(model, ReportOptions(brief=True), directory, NullProgress())
    page = (directory / "index.html").read_text("utf-8")
    figures = re.findall('<figure id="(?!training-curves)(.*?)">(.*?)</figcaption>', page, re.S)
    assert len(figures) > 5
    for stem, caption in figures:
        svg = (directory / "figures" / f"{stem}.svg").read_text("utf-8")
        assert (NOTICE in caption, NOTICE in svg) == (remove_light, remove_light), stem
        assert not (remove_light and re.search(">original<|[Oo]riginals", caption + svg)), stem
