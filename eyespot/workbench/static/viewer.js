// An SVG image viewer with pan, zoom and annotation input, by pointer or keyboard.

import { buildApiUrl } from "./api.js";
import { createButton, createElement, createHint, setChildren } from "./shared/dom.js";
import { clamp } from "./shared/math.js";

const MAX_ZOOM = 32;
const DRAG_THRESHOLD_PIXELS = 4;
const ARROW_DIRECTIONS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** Create an SVG element with `attributes` and `children`. */
export function createSvgElement(tagName, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * Create an image viewer. Points are [x, y] in image pixels, and `screenPixelSize` is the size of
 * one screen pixel in image pixels.
 * @param {string} label Accessible name.
 * @param {string} href URL of the image.
 * @param {number[]} size Width and height of the image.
 * @param {object} options `tool` may have `onClick(point, screenPixelSize)`,
 *   `onDrag(points, screenPixelSize)` and `onEnter()`. `createOverlay(screenPixelSize)` returns the
 *   SVG elements to show over the image.
 * @returns {{element: HTMLElement, renderView: Function}} `renderView` rebuilds the overlay.
 */
export function createViewer(
  label,
  href,
  [width, height],
  { tool = {}, createOverlay = () => [] } = {},
) {
  let zoom = 1;
  // The keyboard cursor. The view is centred on it as far as the image's edges allow.
  let cursor = [width / 2, height / 2];
  let isPanMode = false;
  const overlay = createSvgElement("g");
  const dragPath = createSvgElement("polyline", { class: "draft-path" });
  const crosshair = createSvgElement("path", { class: "crosshair" });
  const svg = createSvgElement("svg", { tabindex: 0, role: "application", "aria-label": label });
  svg.append(createSvgElement("image", { href, width, height }), overlay, dragPath, crosshair);
  svg.style.aspectRatio = `${width} / ${height}`;
  const getScreenPixelSize = () => 1 / (svg.getScreenCTM()?.a || 1);

  function renderView() {
    cursor = [clamp(cursor[0], 0, width), clamp(cursor[1], 0, height)];
    const [viewWidth, viewHeight] = [width / zoom, height / zoom];
    const left = clamp(cursor[0] - viewWidth / 2, 0, width - viewWidth);
    const top = clamp(cursor[1] - viewHeight / 2, 0, height - viewHeight);
    svg.setAttribute("viewBox", [left, top, viewWidth, viewHeight].join(" "));
    const radius = 9 * getScreenPixelSize();
    crosshair.setAttribute(
      "d",
      `M${cursor}m${-radius},0h${2 * radius}m${-radius},${-radius}v${2 * radius}`,
    );
    overlay.replaceChildren(...createOverlay(getScreenPixelSize()));
  }
  function getViewCentre() {
    const box = svg.viewBox.baseVal;
    return [box.x + box.width / 2, box.y + box.height / 2];
  }
  /** Multiply `zoom` by `factor`, about the image point `anchor` if given, else about `cursor`. */
  function scaleZoom(factor, anchor) {
    const previousZoom = zoom;
    zoom = clamp(zoom * factor, 1, MAX_ZOOM);
    if (anchor)
      cursor = getViewCentre().map(
        (coordinate, axis) => anchor[axis] + ((coordinate - anchor[axis]) * previousZoom) / zoom,
      );
    renderView();
  }
  function toImagePoint({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
    return [clamp(x, 0, width), clamp(y, 0, height)].map(
      (coordinate) => Math.round(10 * coordinate) / 10,
    );
  }

  svg.onwheel = (event) => {
    if (!event.ctrlKey && document.activeElement !== svg) return;
    event.preventDefault();
    scaleZoom(event.deltaY < 0 ? 1.2 : 1 / 1.2, toImagePoint(event));
  };
  svg.onpointerdown = (downEvent) => {
    if (!downEvent.isPrimary || downEvent.button > 1) return;
    const shouldPan = isPanMode || !tool.onDrag || downEvent.shiftKey || downEvent.button === 1;
    const points = [toImagePoint(downEvent)];
    const startCentre = getViewCentre();
    let isDrag = false;
    svg.setPointerCapture(downEvent.pointerId);
    svg.onpointermove = (event) => {
      const delta = [event.clientX - downEvent.clientX, event.clientY - downEvent.clientY];
      isDrag ||= Math.hypot(...delta) > DRAG_THRESHOLD_PIXELS;
      if (!isDrag) return;
      if (shouldPan) {
        cursor = startCentre.map(
          (coordinate, axis) => coordinate - delta[axis] * getScreenPixelSize(),
        );
        return renderView();
      }
      points.push(toImagePoint(event));
      dragPath.setAttribute("points", points.join(" "));
    };
    svg.onpointerup = svg.onpointercancel = (event) => {
      svg.onpointermove = svg.onpointerup = svg.onpointercancel = null;
      dragPath.removeAttribute("points");
      if (event.type === "pointercancel" || isPanMode) return;
      if (!isDrag) tool.onClick?.(points[0], getScreenPixelSize());
      else if (!shouldPan) tool.onDrag(points, getScreenPixelSize());
    };
  };
  svg.onkeydown = (event) => {
    const stepSize = (event.shiftKey ? 2 : 12) * getScreenPixelSize();
    if (event.key in ARROW_DIRECTIONS)
      cursor = cursor.map(
        (coordinate, axis) => coordinate + ARROW_DIRECTIONS[event.key][axis] * stepSize,
      );
    else if ("+=-".includes(event.key)) scaleZoom(event.key === "-" ? 1 / 1.5 : 1.5);
    else if (event.key === " ") tool.onClick?.(cursor, getScreenPixelSize());
    else if (event.key === "Enter") tool.onEnter?.();
    else return;
    event.preventDefault();
    renderView();
  };
  new ResizeObserver(renderView).observe(svg);
  renderView();

  const togglePanMode = () => (panButton.ariaPressed = isPanMode = !isPanMode);
  const panButton = createButton("Move", togglePanMode, { ariaPressed: false });
  const keyboardHelp = `Arrows move the cross, + and − zoom${tool.onClick ? ", and Space clicks there" : ""}.`;
  const controls = [
    createButton("+", () => scaleZoom(1.5), { ariaLabel: "Zoom in" }),
    createButton("−", () => scaleZoom(1 / 1.5), { ariaLabel: "Zoom out" }),
    createButton("Reset zoom", () => scaleZoom(0)),
    tool.onDrag && panButton,
    createElement("small.keyboard-help", {}, keyboardHelp),
  ];
  return {
    element: createElement("div.viewer", {}, svg, createElement("div.row", {}, controls)),
    renderView,
  };
}

/** Show `children` under `title` in the modal dialog, and return a function that closes it. */
export function openDialog(title, ...children) {
  const dialog = document.querySelector("dialog");
  const closeDialog = () => dialog.close();
  setChildren(dialog, createElement("h2", {}, title, createButton("Close", closeDialog)), children);
  dialog.showModal();
  return closeDialog;
}

/** Open the photograph `file`, whose `size` is [width, height], in a viewer dialog. */
export const openPhotographDialog = (file, size) =>
  openDialog(
    file,
    createViewer(file, buildApiUrl("photograph", { file }), size).element,
    createHint(size.join(" × "), " pixels"),
  );

/** Load the image at `src` and return its [width, height]. */
export async function fetchImageSize(src) {
  const image = createElement("img", { src });
  await image.decode();
  return [image.naturalWidth, image.naturalHeight];
}

/** Create a button that shows the image at `src` and opens it in a viewer dialog. */
export function createZoomableImage(src, alt) {
  const openViewer = async () =>
    openDialog(alt, createViewer(alt, src, await fetchImageSize(src)).element);
  return createElement(
    "button.zoomable-image",
    { onclick: openViewer },
    createElement("img", { src, alt }),
  );
}
