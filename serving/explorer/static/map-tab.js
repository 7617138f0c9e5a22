// The Map tab: its controls, and loading the data that the view state selects.

import { getCamera } from "./camera.js";
import {
  fetchColumn,
  fetchPositions,
  formatSpaceName,
  getAllRows,
  model,
  overview,
} from "./collection.js";
import { ZOOM_STEP, installGestureHandlers } from "./gestures.js";
import { createSelectionSummary, selectRowsInLasso, setLasso } from "./lasso.js";
import { createLegend, getFilteredRows } from "./legend.js";
import { DEFAULT_COLOUR, MISSING_COLOUR, computeColourScale } from "./palette.js";
import { createRenderer } from "./renderer.js";
import { loadSeparationSummary } from "./separation.js";
import {
  createButton,
  createElement,
  createToggleGroup,
  getElement,
  renderAsync,
  setChildren,
} from "./shared/dom.js";
import { addSelectionListener, selectSpecimen } from "./specimen.js";
import { createThumbnail } from "./thumbnails.js";
import { pushView, replaceView, view, watchView } from "./view-state.js";

const canvas = document.querySelector("canvas");
const getCurrentSpace = () => view.space || (model.picture ? "ladder" : model.spaces.at(-1));
const getColourColumnName = () => view.colour || overview.colourings[0];

function renderLegend(column, colourScale) {
  const legend = getElement("legend");
  const focusedFilter = legend.contains(document.activeElement) && document.activeElement.value;
  setChildren(legend, createLegend(column, colourScale));
  [...legend.children].find((chip) => chip.value === focusedFilter)?.focus();
}

/** Highlight `rows` and dim the rest. Missing values are drawn first so as not to hide rare labels. */
function splitIntoLayers(rows, rowColours) {
  const isHighlighted = new Uint8Array(rowColours.length);
  for (const row of rows) isHighlighted[row] = 1;
  const missingRows = rows.filter((row) => rowColours[row] === MISSING_COLOUR);
  const colouredRows = rows.filter((row) => rowColours[row] !== MISSING_COLOUR);
  const highlightedRows = new Uint32Array(rows.length);
  highlightedRows.set(missingRows);
  highlightedRows.set(colouredRows, missingRows.length);
  return { highlightedRows, dimmedRows: getAllRows().filter((row) => !isHighlighted[row]) };
}

/** Return the colour of each row, and render the legend if `isCurrent()`. */
async function loadRowColours(isCurrent) {
  const columnName = getColourColumnName();
  const column = columnName && (await fetchColumn(columnName));
  const colourScale = column
    ? computeColourScale(column)
    : { rowColours: new Uint32Array(overview.ids.length).fill(DEFAULT_COLOUR) };
  if (isCurrent()) renderLegend(column, colourScale);
  return colourScale.rowColours;
}

async function loadScene(renderer, isCurrent) {
  const space = getCurrentSpace();
  const [rowColours, positions, filteredRows] = await Promise.all([
    loadRowColours(isCurrent),
    fetchPositions(space),
    getFilteredRows(),
  ]);
  const lassoRows = await selectRowsInLasso(filteredRows);
  if (!isCurrent()) return;
  const layers = splitIntoLayers(lassoRows ?? filteredRows, rowColours);
  renderer.updateScene({ space, positions, rowColours, filteredRows, ...layers });
  setChildren(getElement("group"), createSelectionSummary(filteredRows, lassoRows));
}

/** The request waits for the layout because the server runs one background job at a time. */
function renderSeparation() {
  const columnName = getColourColumnName();
  const layoutSettled = fetchPositions(getCurrentSpace()).catch(() => {});
  const loadSummary = () => layoutSettled.then(() => loadSeparationSummary(columnName));
  renderAsync(getElement("separation"), loadSummary, "Comparing the levels…");
}

async function panToItem(itemId) {
  const row = overview.ids.indexOf(itemId);
  // `loadScene` reports layout errors.
  const positions = row >= 0 && (await fetchPositions(getCurrentSpace()).catch(() => null));
  if (positions) getCamera(canvas).panIntoView(positions[2 * row], positions[2 * row + 1]);
}

/** Show the tooltip of `row` next to the pixel (`x`, `y`), or hide it if `row` is -1. */
function updateTooltip(row, x, y) {
  const tooltip = getElement("tip");
  tooltip.hidden = row < 0;
  canvas.classList.toggle("over-item", row >= 0);
  if (row < 0) return;
  if (tooltip.row !== row)
    setChildren(tooltip, createThumbnail(overview.ids[row], ""), overview.files[row]);
  tooltip.row = row;
  const getCssOffset = (pointer, tooltipSize, canvasSize) =>
    `${pointer + tooltipSize + 16 < canvasSize ? pointer + 14 : Math.max(0, pointer - tooltipSize - 14)}px`;
  tooltip.style.left = getCssOffset(x, tooltip.offsetWidth, canvas.clientWidth);
  tooltip.style.top = getCssOffset(y, tooltip.offsetHeight, canvas.clientHeight);
}

function selectViewport() {
  const camera = getCamera(canvas);
  const corners = [
    [0, 0],
    [camera.width, 0],
    [camera.width, camera.height],
    [0, camera.height],
  ];
  setLasso(corners, camera, getCurrentSpace());
}

function initControls() {
  const spaceToggles = createToggleGroup(
    "Level",
    model.spaces.map((space) => [space, formatSpaceName(space)]),
    (space) => pushView({ space, at: [] }),
  );
  const columnOptions = overview.colourings.map((name) =>
    createElement("option", { value: name }, name),
  );
  const columnSelect = createElement("select", {}, columnOptions);
  columnSelect.onchange = () => pushView({ colour: columnSelect.value });
  const thumbnailButton = createButton("Thumbnails", () =>
    pushView({ dots: view.dots ? "" : "1" }),
  );
  const lassoButton = createButton("Lasso", () => setLassoMode(!isLassoMode()), {
    title: "Drag around a group to select it. Shift-drag does the same.",
  });
  const isLassoMode = () => lassoButton.ariaPressed === "true";
  function setLassoMode(isEnabled) {
    lassoButton.ariaPressed = isEnabled;
    canvas.classList.toggle("lasso-mode", isEnabled);
  }
  const createZoomButton = (text, label, onClick) =>
    createButton(text, onClick, { ariaLabel: label, title: label });
  setChildren(
    getElement("map-tools"),
    model.spaces.length > 1 && spaceToggles.element,
    columnOptions.length > 0 && createElement("label", {}, "Colour by ", columnSelect),
  );
  setChildren(
    getElement("modes"),
    thumbnailButton,
    lassoButton,
    createButton("Group all in view", selectViewport),
  );
  setChildren(
    getElement("zoom"),
    createZoomButton("+", "Zoom in", () => getCamera(canvas).panAndZoom(0, 0, ZOOM_STEP)),
    createZoomButton("−", "Zoom out", () => getCamera(canvas).panAndZoom(0, 0, 1 / ZOOM_STEP)),
    createZoomButton("□", "Show all", () => replaceView({ at: [] })),
  );
  setLassoMode(false);
  watchView(["space", "colour", "dots"], () => {
    spaceToggles.setValue(getCurrentSpace());
    columnSelect.value = getColourColumnName();
    thumbnailButton.ariaPressed = !view.dots;
  });
  return { isLassoMode, setLassoMode };
}

/** Build the Map tab and subscribe it to the view state. Call once. */
export function initMapTab() {
  const renderer = createRenderer(canvas);
  const { isLassoMode, setLassoMode } = initControls();
  installGestureHandlers(canvas, {
    isLassoMode,
    onLassoMove: (lassoPath) => renderer.updateScene({ lassoPath }),
    onLassoEnd(lassoPath) {
      setLasso(lassoPath, getCamera(canvas), getCurrentSpace());
      setLassoMode(false);
    },
    onSelect(x, y, hitRadius) {
      const row = renderer.findRowAt(x, y, hitRadius);
      if (row >= 0) selectSpecimen(overview.ids[row]);
    },
    onHover: (x, y, hitRadius) =>
      updateTooltip(hitRadius ? renderer.findRowAt(x, y, hitRadius) : -1, x, y),
  });
  watchView(["space"], () => renderer.updateScene({ positions: null }));
  watchView(["space", "colour", "only", "lasso", "lassoed"], () =>
    renderAsync(
      getElement("map-state"),
      (isCurrent) => loadScene(renderer, isCurrent),
      "Computing the map layout. The first time takes a few seconds.",
    ),
  );
  if (model.picture && getColourColumnName()) watchView(["colour"], renderSeparation);
  addSelectionListener(panToItem);
  watchView(["at", "dots"], () => renderer.updateScene());
  watchView(["item"], () => renderer.updateScene({ selectedRow: overview.ids.indexOf(view.item) }));
}
