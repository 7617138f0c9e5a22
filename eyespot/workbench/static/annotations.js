// Edit the project's annotations: regions and landmarks on the atlas, marks and palette colours.

import { getJson, postJson } from "./api.js";
import { createLabel, ignoreDoubleClick } from "./fields.js";
import { updateProject } from "./project-state.js";
import { createButton, createElement, createHint, setChildren } from "./shared/dom.js";
import { createSvgElement, createViewer } from "./viewer.js";

const CLOSE_POLYGON_RADIUS_PIXELS = 8;

/**
 * Apply `transform` to the server's list `listName`, then reload `annotations` in place.
 * The list is fetched first because another browser tab may have changed it.
 * @returns {Promise<true|undefined>} True if the server accepted the change.
 */
export function updateAnnotations(annotations, listName, transform) {
  return updateProject(async () => {
    const entries = (await getJson("drawn"))[listName];
    const projectState = await postJson("drawn", { [listName]: transform(entries) });
    Object.assign(annotations, await getJson("drawn"));
    return projectState;
  });
}

/** Return a transform for `updateAnnotations` that removes the entries equal to `target`. */
export const removeEntry = (target) => (entries) =>
  entries.filter((entry) => JSON.stringify(entry) !== JSON.stringify(target));

/** Return a transform for `updateAnnotations` that appends `entry` and removes its duplicates. */
export const appendEntry = (entry) => (entries) => [...removeEntry(entry)(entries), entry];

/** Create SVG `text` above the image point [x, y], at a constant size on screen. */
export const createTextMarker = (text, [x, y], screenPixelSize) =>
  createSvgElement(
    "text",
    { x, y: y - 8 * screenPixelSize, "font-size": 17 * screenPixelSize },
    text,
  );

/** Create an SVG circle at the image point [x, y], at a constant size on screen. */
export const createPointMarker = ([x, y], screenPixelSize) =>
  createSvgElement("circle", { cx: x, cy: y, r: 3.5 * screenPixelSize });

/** Create a chip that shows `icons` and `text`, and calls `onRemove` when clicked. */
export const createRemovableChip = (text, onRemove, ...icons) =>
  createButton([icons, text, " ×"], ignoreDoubleClick(onRemove), {
    className: "chip",
    ariaLabel: `Remove ${text}`,
  });

/** Create an input for an annotation's name, and return {element, getValue}. */
export function createNameField(label, initialValue) {
  const input = createElement("input", { value: initialValue, maxLength: 60 });
  return { element: createLabel(label, input), getValue: () => input.value.trim() };
}

/**
 * Like `createNameField`, but initially empty. While it is empty, `getValue(entries)` returns
 * `prefix` with the lowest number that no name in `entries` uses.
 */
export function createNumberedNameField(label, prefix) {
  const { element, getValue } = createNameField(label, "");
  element.querySelector("input").placeholder = `${prefix} 1, ${prefix} 2, …`;
  function findUnusedName(entries) {
    const usedNames = new Set(entries.map((entry) => entry.name));
    let number = 1;
    while (usedNames.has(`${prefix} ${number}`)) number++;
    return `${prefix} ${number}`;
  }
  return { element, getValue: (entries) => getValue() || findUnusedName(entries) };
}

const getTopmostPoint = (points) =>
  points.reduce((topmost, point) => (point[1] < topmost[1] ? point : topmost));

/**
 * Create an editor for the named polygons on one image.
 * @param {object} annotations The response of /api/drawn, updated in place.
 * @param {string} listName "regions" or "marks".
 * @param {{file: string, href: string, size: number[]}} image
 * @param {object} nameField From `createNameField` or `createNumberedNameField`. It names new polygons.
 * @param {Function} onChange Called after each attempt to save.
 */
export function createOutlineEditor(
  annotations,
  listName,
  { file, href, size },
  nameField,
  onChange = () => {},
) {
  const chipList = createElement("div.chips");
  const getOutlines = () => annotations[listName].filter((outline) => outline.file === file);
  let draftVertices = [];

  function renderEditor() {
    const chips = getOutlines().map((outline, index) =>
      createRemovableChip(`${index + 1} ${outline.name}`, () =>
        updateOutlines(removeEntry(outline)),
      ),
    );
    setChildren(chipList, chips);
    finishButton.disabled = draftVertices.length < 3;
    undoButton.disabled = !draftVertices.length;
    viewer.renderView();
  }
  async function updateOutlines(transform) {
    const isSaved = await updateAnnotations(annotations, listName, transform);
    renderEditor();
    onChange();
    return isSaved;
  }
  async function saveOutline(points = draftVertices) {
    if (points.length < 3) return;
    // If the server rejects the name, the polygon remains as the draft and can be saved again.
    draftVertices = points;
    function appendOutline(entries) {
      // A polygon that is submitted twice must get the same name, so that it is deduplicated.
      const otherEntries = entries.filter((entry) => String(entry.points) !== String(points));
      return appendEntry({ name: nameField.getValue(otherEntries), file, points })(entries);
    }
    if (await updateOutlines(appendOutline)) {
      if (draftVertices === points) draftVertices = [];
      renderEditor();
    }
  }
  function addVertex(point, screenPixelSize) {
    const closesPolygon =
      draftVertices.length > 2 &&
      Math.hypot(point[0] - draftVertices[0][0], point[1] - draftVertices[0][1]) <
        CLOSE_POLYGON_RADIUS_PIXELS * screenPixelSize;
    if (closesPolygon) return saveOutline();
    draftVertices = [...draftVertices, point];
    renderEditor();
  }
  function removeLastVertex() {
    draftVertices = draftVertices.slice(0, -1);
    renderEditor();
  }
  const createOverlay = (screenPixelSize) => [
    ...getOutlines().flatMap(({ points }, index) => [
      createSvgElement("polygon", { class: "outline", points: points.join(" ") }),
      createTextMarker(index + 1, getTopmostPoint(points), screenPixelSize),
    ]),
    createSvgElement("polyline", { class: "draft-path", points: draftVertices.join(" ") }),
    ...draftVertices.slice(0, 1).map((vertex) => createPointMarker(vertex, screenPixelSize)),
  ];

  const finishButton = createButton("Finish the outline", () => saveOutline());
  const undoButton = createButton("Undo a corner", removeLastVertex);
  const viewer = createViewer(`Outlines on ${file}`, href, size, {
    tool: { onClick: addVertex, onDrag: saveOutline, onEnter: saveOutline },
    createOverlay,
  });
  renderEditor();
  return [
    createHint("Drag round it, or click its corners and then the first again."),
    viewer.element,
    createElement("div.row", {}, finishButton, undoButton),
    chipList,
  ];
}
