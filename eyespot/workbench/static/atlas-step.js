// Step 4: annotate landmarks and regions on the atlas, for transfer to every photograph.

import {
  appendEntry,
  createNumberedNameField,
  createOutlineEditor,
  createPointMarker,
  createRemovableChip,
  createTextMarker,
  removeEntry,
  updateAnnotations,
} from "./annotations.js";
import { buildApiUrl, buildFileUrl, getJson } from "./api.js";
import {
  createDownloadLink,
  createFieldRow,
  createModelRequiredHint,
  createPhotographPicker,
  createSection,
  createWarning,
} from "./fields.js";
import { createJobPanel, getCurrentResultVersion } from "./job-panel.js";
import {
  createAsyncReactiveElement,
  createReactiveElement,
  fetchInspection,
  project,
} from "./project-state.js";
import { createElement, createHint, renderAsync, setChildren } from "./shared/dom.js";
import { createViewer, fetchImageSize } from "./viewer.js";

const createLandmarkMarkers = (points, screenPixelSize) =>
  points.flatMap((point, index) => [
    createPointMarker(point, screenPixelSize),
    createTextMarker(index + 1, point, screenPixelSize),
  ]);

function createLandmarkEditor(annotations, { href, size }) {
  const chipList = createElement("div.chips");
  const updateLandmarks = (transform) =>
    updateAnnotations(annotations, "landmarks", transform).then(renderLandmarks);
  function renderLandmarks() {
    const chips = annotations.landmarks.map((point, index) =>
      createRemovableChip(`landmark ${index + 1}`, () => updateLandmarks(removeEntry(point))),
    );
    setChildren(chipList, chips);
    viewer.renderView();
  }
  const viewer = createViewer("Landmarks on the atlas", href, size, {
    tool: { onClick: (point) => updateLandmarks(appendEntry(point)) },
    createOverlay: (screenPixelSize) =>
      createLandmarkMarkers(annotations.landmarks, screenPixelSize),
  });
  renderLandmarks();
  return [
    createHint("Click each in turn. They are then found on every photograph."),
    viewer.element,
    chipList,
  ];
}

function createLandmarkResults(sizesByFile) {
  if (!getCurrentResultVersion("landmarks")) return [];
  const container = createElement("div");
  const showLandmarks = (file) =>
    renderAsync(container, async () => {
      const points = await getJson("landmarks", { file });
      const createOverlay = (screenPixelSize) => createLandmarkMarkers(points, screenPixelSize);
      const href = buildApiUrl("photograph", { file });
      return createViewer(`Landmarks on ${file}`, href, sizesByFile.get(file), { createOverlay })
        .element;
    });
  return [
    createFieldRow(createPhotographPicker([...sizesByFile.keys()], "", showLandmarks)),
    container,
    createElement("p", {}, createDownloadLink(buildFileUrl("landmarks.csv"), "landmarks.csv")),
  ];
}

async function loadStepContent() {
  if (!project.model) return createModelRequiredHint();
  if (!project.atlas)
    return createHint(
      "The fit found no atlas, so there is nothing to annotate. Go on to the traits.",
    );
  const href = buildFileUrl(project.atlas, project.model);
  const [annotations, size, { sizesByFile }] = await Promise.all([
    getJson("drawn"),
    fetchImageSize(href),
    fetchInspection(),
  ]);
  const atlasImage = { file: "atlas.png", href, size };
  const nameField = createNumberedNameField("Name of the region", "region");
  return [
    annotations.is_on_another_atlas &&
      createWarning("A later fit changed the atlas. Check that your annotations still line up."),
    createSection(
      "Regions",
      createElement(
        "p",
        {},
        "Traits are also measured within each region. It covers only the side on which you outline it. Outlines with the same name form one region.",
      ),
      createFieldRow(nameField.element),
      createOutlineEditor(annotations, "regions", atlasImage, nameField),
    ),
    createSection(
      "Landmarks",
      createLandmarkEditor(annotations, atlasImage),
      createJobPanel(
        "landmarks",
        () => "Find them on every photograph",
        () => annotations.landmarks.length > 0,
      ),
      createReactiveElement(
        "div.stack",
        () => getCurrentResultVersion("landmarks"),
        () => createLandmarkResults(sizesByFile),
      ),
    ),
  ];
}

/** Create the content of the Atlas step. */
export const createAtlasStep = () =>
  createAsyncReactiveElement("div.stack", () => project.model, loadStepContent);
