// The side panel: the selected specimen's reconstruction, labels, rarity and nearest neighbours.

import { fetchJson } from "./api.js";
import { LEVELS, createLevelHeading, model } from "./collection.js";
import { loadSearchResults } from "./search-results.js";
import {
  createAlert,
  createAsyncElement,
  createElement,
  createFigure,
  createHint,
  getElement,
  renderAsync,
} from "./shared/dom.js";
import { formatDecimal, formatPercent, toPngUrl } from "./shared/format.js";
import { createEmptyState } from "./specimen-search.js";
import {
  addSelectionListener,
  createSpecimenImage,
  fetchSpecimen,
  getSpecimenLabels,
  splitByLevel,
} from "./specimen.js";
import { isUploadKey } from "./uploads.js";
import { view, watchView } from "./view-state.js";

const NEIGHBOURS_PER_LEVEL = 4;
const NEIGHBOURS_WITHOUT_LADDER = 12;

async function loadReconstruction(specimen) {
  const { images } = await fetchJson("decode", { codes: [splitByLevel(specimen.codes)] });
  return createElement("img", { src: toPngUrl(images[0]), alt: "Reconstruction" });
}

const createMeterRow = (name, meterProperties, valueText, title = "") =>
  createElement(
    "div.measure",
    { title },
    createElement("span", {}, name),
    createElement("meter", meterProperties),
    createElement("span", {}, valueText),
  );

function createLabelSection(specimen) {
  const rows = model.label_columns.flatMap((column) =>
    getSpecimenLabels(specimen, column).map((label) => {
      const probability = specimen.probabilities[label];
      const name = [column.exclusive && createElement("small", {}, column.name), " ", label];
      const source = specimen.labels.includes(label) ? "table" : "predicted";
      return createMeterRow(
        [name, " ", createElement("small.source", {}, source)],
        { value: probability, ariaLabel: label },
        formatPercent(probability),
      );
    }),
  );
  const content = rows.length ? rows : createHint("None is likely.");
  const subtitle = createElement("small", {}, "with the model’s probability");
  return [createElement("h3", {}, "Labels", subtitle), content];
}

function createRaritySection({ rarity, likelihood }) {
  const category = rarity > 3 ? "very rare" : rarity > 1.5 ? "unusual" : "ordinary";
  const createScoreRow = (name, value, title) =>
    createMeterRow(name, { min: -4, max: 4, value, ariaLabel: name }, formatDecimal(value), title);
  return [
    createElement(
      "h3",
      {},
      `Rarity: ${category}`,
      createElement("small", {}, "in standard deviations"),
    ),
    createScoreRow("rarity", rarity, "Distance from the most similar training specimens"),
    createScoreRow(
      "likelihood",
      likelihood,
      "Closeness to the centre of the training distribution",
    ),
  ];
}

function createNeighbourSection(specimen) {
  const createHitList = (query) => createAsyncElement("div.hits", () => loadSearchResults(query));
  if (!specimen.codes) {
    const hitList = createHitList({ ...specimen.query, k: NEIGHBOURS_WITHOUT_LADDER });
    return [createElement("h3", {}, "Nearest specimens"), hitList];
  }
  // Querying by codes avoids uploading and segmenting a photograph once per level.
  const query = specimen.id ? specimen.query : { codes: splitByLevel(specimen.codes) };
  const createLevelColumn = (level) =>
    createElement(
      "div",
      { role: "group", ariaLabel: `Nearest at ${level}` },
      createLevelHeading(level),
      createHitList({ ...query, space: level, k: NEIGHBOURS_PER_LEVEL }),
    );
  return [
    createElement("h3", {}, "Nearest at each scale"),
    createElement("div.scales", {}, LEVELS.map(createLevelColumn)),
  ];
}

function createMetadataSection({ columns }) {
  const entries = Object.entries(columns).map(([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", {}, `${value ?? ""}`),
  ]);
  const summary = createElement("summary", {}, "Its row of the table");
  return (
    entries.length > 0 && createElement("details", {}, summary, createElement("dl", {}, entries))
  );
}

function createFigures(specimen) {
  const original = specimen.id
    ? createFigure(createSpecimenImage(specimen), "in the collection")
    : createFigure(
        createElement("img.original", { src: specimen.preview, alt: specimen.file }),
        "your photograph",
      );
  if (specimen.verdict === "blank") return original;
  const reconstruction =
    specimen.codes && createAsyncElement("div", () => loadReconstruction(specimen));
  return [
    original,
    !specimen.id &&
      model.can_segment &&
      createFigure(createSpecimenImage(specimen, "Segmented image"), "segmented"),
    reconstruction && createFigure(reconstruction, "reconstructed"),
  ];
}

async function loadPanelContent() {
  if (!view.item)
    return createEmptyState(
      "Choose a specimen",
      "Click one on the map, or drop photographs anywhere on this page.",
    );
  const specimen = await fetchSpecimen(view.item);
  return [
    createElement("h2", {}, specimen.file),
    specimen.warnings.map((warning) => createAlert(warning)),
    createElement("div.figures", {}, createFigures(specimen)),
    specimen.verdict !== "blank" && [
      model.label_columns.length > 0 &&
        specimen.verdict !== "unlike" &&
        createLabelSection(specimen),
      specimen.codes && createRaritySection(specimen),
      createNeighbourSection(specimen),
      createMetadataSection(specimen),
    ],
  ];
}

/** In a narrow viewport the panel is below the tab. The other tabs show the item at the top. */
function scrollToSpecimen(key) {
  const panel = document.querySelector("aside");
  const target = isUploadKey(key) || !getElement("map").hidden ? panel : document.body;
  panel.scrollTop = 0;
  target.scrollIntoView();
}

/** Subscribe the panel to the selected specimen. Call once. */
export function initSpecimenPanel() {
  watchView(["item"], () => renderAsync(getElement("specimen"), loadPanelContent));
  addSelectionListener(scrollToSpecimen);
}
