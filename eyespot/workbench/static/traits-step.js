// Step 5: sample colours and outline marks on a few photographs, then measure all photographs.

import {
  appendEntry,
  createNameField,
  createOutlineEditor,
  createRemovableChip,
  removeEntry,
  updateAnnotations,
} from "./annotations.js";
import { buildApiUrl, buildFileUrl, getJson, showError } from "./api.js";
import {
  createDownloadLink,
  createFieldRow,
  createInputField,
  createModelRequiredHint,
  createPhotographPicker,
  createSection,
} from "./fields.js";
import { createJobPanel, getCurrentResultVersion, getResultVersion } from "./job-panel.js";
import {
  createAsyncReactiveElement,
  createReactiveElement,
  fetchInspection,
  project,
} from "./project-state.js";
import { createElement, createHint, createToggleGroup, setChildren } from "./shared/dom.js";
import { formatCount } from "./shared/format.js";
import { createViewer, createZoomableImage } from "./viewer.js";

const TOOL_OPTIONS = [
  ["colours", "Pick colours"],
  ["marks", "Outline marks"],
];

function createColourPicker(annotations, { file, href, size }, nameField) {
  const chipList = createElement("div.chips");
  const updatePalette = (transform) =>
    updateAnnotations(annotations, "palette", transform).then(renderPalette);
  function createColourChip(entry) {
    const swatch = createElement("span.swatch");
    swatch.style.background = entry.colour;
    return createRemovableChip(
      `${entry.name} ${entry.colour}`,
      () => updatePalette(removeEntry(entry)),
      swatch,
    );
  }
  const renderPalette = () => setChildren(chipList, annotations.palette.map(createColourChip));
  function sampleColour([x, y]) {
    const name = nameField.getValue();
    const addColour = (colour) => updatePalette(appendEntry({ name, colour }));
    getJson("colour", { file, x, y }).then(addColour, showError);
  }
  renderPalette();
  return [
    createHint(
      "Name a colour, and click it in a few places. Every pixel is assigned to the nearest colour, so pick the ground colour too. With atlas.remove_light=true, each is saved as the model recolours it.",
    ),
    createViewer(`Colours of ${file}`, href, size, { tool: { onClick: sampleColour } }).element,
    chipList,
  ];
}

function createAnnotationTools(annotations, sizesByFile) {
  const editorContainer = createElement("div.stack");
  const markHint = createHint();
  const nameFields = {
    colours: createNameField("Name of the colour", "orange"),
    marks: createNameField("Kind of mark", "eyespot"),
  };
  let currentTool = "colours";
  let currentFile;
  function updateMarkHint() {
    const files = [...new Set(annotations.marks.map((mark) => mark.file))];
    const progressText = files.length
      ? ` So far ${formatCount(files.length, "photograph")}: ${files.join(", ")}.`
      : "";
    markHint.textContent = `Outline every mark of a kind on five to eight photographs. On a symmetric body, one side will do.${progressText}`;
  }
  function renderEditor() {
    const image = {
      file: currentFile,
      href: buildApiUrl("photograph", { file: currentFile }),
      size: sizesByFile.get(currentFile),
    };
    toolToggles.setValue(currentTool);
    setChildren(
      editorContainer,
      createFieldRow(nameFields[currentTool].element),
      currentTool === "colours"
        ? createColourPicker(annotations, image, nameFields.colours)
        : [
            markHint,
            createOutlineEditor(annotations, "marks", image, nameFields.marks, updateMarkHint),
          ],
    );
  }
  const toolToggles = createToggleGroup("Tool", TOOL_OPTIONS, (tool) => {
    currentTool = tool;
    renderEditor();
  });
  updateMarkHint();
  const photographPicker = createPhotographPicker(
    [...sizesByFile.keys()],
    annotations.marks.at(-1)?.file,
    (file) => {
      currentFile = file;
      renderEditor();
    },
  );
  return [createFieldRow(toolToggles.element, photographPicker), editorContainer];
}

const createMeasurementResults = () =>
  getCurrentResultVersion("measure") && [
    createElement(
      "p",
      {},
      createDownloadLink(buildFileUrl("traits.csv"), "traits.csv", "Download the table of traits"),
    ),
    createElement(
      "p",
      {},
      "Check the overlays. If a colour or a mark is wrong on one, pick or outline it there, and measure again.",
    ),
    createZoomableImage(
      buildFileUrl("traits-overlays.png", getResultVersion("measure")),
      "Overlays, the most unusual first",
    ),
  ];

async function loadStepContent() {
  if (!project.model) return createModelRequiredHint();
  const [annotations, { sizesByFile }] = await Promise.all([getJson("drawn"), fetchInspection()]);
  const createColourCountField = () =>
    !annotations.palette.length &&
    createInputField("No colours are picked, so learn this many", "colours", {
      type: "number",
      min: 2,
      max: 16,
    });
  return [
    createSection("Colours and marks", createAnnotationTools(annotations, sizesByFile)),
    createSection(
      "Measure",
      createReactiveElement(
        "div.fields",
        () => annotations.palette.length > 0,
        createColourCountField,
      ),
      createJobPanel("measure", () => "Measure every photograph"),
      createReactiveElement(
        "div.stack",
        () => getCurrentResultVersion("measure"),
        createMeasurementResults,
      ),
    ),
  ];
}

/** Create the content of the Traits step. */
export const createTraitsStep = () =>
  createAsyncReactiveElement("div.stack", () => project.model, loadStepContent);
