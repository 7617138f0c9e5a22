// A dialog for correcting one segmentation mask with foreground and background strokes.

import { buildApiUrl, postJson } from "./api.js";
import { updateProject } from "./project-state.js";
import {
  createAlert,
  createButton,
  createElement,
  createHint,
  createToggleGroup,
  setChildren,
} from "./shared/dom.js";
import { toPngUrl } from "./shared/format.js";
import { createSvgElement, createViewer, openDialog } from "./viewer.js";

const BRUSH_WIDTH_PIXELS = 10;
const BRUSH_OPTIONS = [
  [true, "Specimen"],
  [false, "Not specimen"],
];

/**
 * Open the mask editor.
 * @param {string} file Name of the photograph.
 * @param {number[]} size Its width and height in pixels.
 * @param {Function} hasSavedMask Returns whether the user has already saved a mask for it.
 */
export function openMaskEditor(file, [width, height], hasSavedMask) {
  // A stroke's points are fractions of `width` and `height`, and its width of `longestSide`.
  const strokes = [];
  const longestSide = Math.max(width, height);
  const status = createElement("div", { role: "status" });
  const maskOverlay = createSvgElement("image", { width, height, preserveAspectRatio: "none" });
  let isForegroundBrush = true;
  let lastRequest = Promise.resolve();

  /** Requests run sequentially because "save" stores the server's most recent preview. */
  function enqueueRequest(sendRequest) {
    setChildren(status, createElement("p.waiting", {}, "Working…"));
    viewer.renderView();
    const request = lastRequest.then(sendRequest).then(
      () => request === lastRequest && setChildren(status),
      (error) => setChildren(status, createAlert(error.message)),
    );
    lastRequest = request;
  }
  const updatePreview = () =>
    enqueueRequest(async () => {
      const { veil: overlayPng } = await postJson("cutout/try", { file, strokes });
      maskOverlay.setAttribute("href", toPngUrl(overlayPng));
    });
  function addStroke(points, screenPixelSize) {
    strokes.push({
      is_specimen: isForegroundBrush,
      points: points.map(([x, y]) => [x / width, y / height]),
      width: (BRUSH_WIDTH_PIXELS * screenPixelSize) / longestSide,
    });
    updatePreview();
  }
  const createStrokeElement = (stroke) =>
    createSvgElement("polyline", {
      class: stroke.is_specimen ? "stroke foreground" : "stroke background",
      // The first point is repeated so that a single click renders as a dot.
      points: [stroke.points[0], ...stroke.points]
        .map(([x, y]) => [x * width, y * height])
        .join(" "),
      "stroke-width": stroke.width * longestSide,
    });
  const submitAndClose = (action) =>
    enqueueRequest(async () => {
      const projectState = await postJson(`cutout/${action}`, { file });
      updateProject(() => projectState);
      closeDialog();
    });

  const viewer = createViewer(
    `Mask of ${file}`,
    buildApiUrl("photograph", { file }),
    [width, height],
    {
      tool: {
        onDrag: addStroke,
        onClick: (point, screenPixelSize) => addStroke([point], screenPixelSize),
      },
      createOverlay: () => [maskOverlay, ...strokes.map(createStrokeElement)],
    },
  );
  const brushToggles = createToggleGroup("Brush", BRUSH_OPTIONS, (isForeground) => {
    isForegroundBrush = isForeground;
    brushToggles.setValue(isForeground);
  });
  brushToggles.setValue(true);
  const closeDialog = openDialog(
    file,
    createHint(
      "Click or drag on what is wrong. A stroke spreads to similar pixels; zoom in for a finer brush.",
    ),
    createElement(
      "div.row",
      {},
      brushToggles.element,
      createButton("Undo", () => strokes.pop() && updatePreview()),
      createButton("Save this mask", () => submitAndClose("save"), { className: "primary" }),
      hasSavedMask() && createButton("Delete its mask", () => submitAndClose("forget")),
      status,
    ),
    viewer.element,
  );
  updatePreview();
}
