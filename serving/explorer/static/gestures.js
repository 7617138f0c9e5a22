// Translate pointer, wheel and keyboard events on the map into pan, zoom, selection and lasso.

import { getCamera } from "./camera.js";
import { clearLasso } from "./lasso.js";
import { replaceView } from "./view-state.js";

// In pixels: the movement that turns a click into a drag, and the hit-test radius around a dot.
const MOUSE_TOLERANCES = { dragThreshold: 4, hitRadius: 14 };
const TOUCH_TOLERANCES = { dragThreshold: 10, hitRadius: 22 };
const PAN_STEP_PIXELS = 40;
export const ZOOM_STEP = 1.6;

const getEventPoint = (event) => [event.offsetX, event.offsetY];
const getDistance = ([x1, y1], [x2, y2]) => Math.hypot(x1 - x2, y1 - y2);

/**
 * Install the input handlers on `canvas`. All coordinates are CSS pixels.
 * @param {HTMLCanvasElement} canvas
 * @param {object} handlers `isLassoMode()`, `onLassoMove(path)`, `onLassoEnd(path)`,
 *   `onSelect(x, y, hitRadius)` and `onHover(x, y, hitRadius)`. `onHover()` ends a hover.
 */
export function installGestureHandlers(canvas, handlers) {
  const pointsByPointerId = new Map();
  let lassoPath;
  let dragDistance = 0;

  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pointsByPointerId.set(event.pointerId, getEventPoint(event));
    dragDistance = pointsByPointerId.size > 1 ? Infinity : 0;
    const startsLasso = pointsByPointerId.size === 1 && (event.shiftKey || handlers.isLassoMode());
    lassoPath = startsLasso ? [getEventPoint(event)] : null;
    handlers.onHover();
  };
  canvas.onpointermove = (event) => {
    const previousPoint = pointsByPointerId.get(event.pointerId);
    const point = getEventPoint(event);
    if (!previousPoint) return handlers.onHover(...point, MOUSE_TOLERANCES.hitRadius);
    pointsByPointerId.set(event.pointerId, point);
    dragDistance += getDistance(previousPoint, point);
    if (lassoPath) {
      // The browser coalesces pointermove events while the main thread is busy.
      const coalescedEvents = event.getCoalescedEvents?.().slice(0, -1) ?? [];
      lassoPath = [...lassoPath, ...coalescedEvents.map(getEventPoint), point];
      return handlers.onLassoMove(lassoPath);
    }
    // A pinch zooms about the other pointer.
    const anchor = [...pointsByPointerId].find(([id]) => id !== event.pointerId)?.[1];
    if (anchor) {
      const zoomFactor = getDistance(point, anchor) / (getDistance(previousPoint, anchor) || 1);
      getCamera(canvas).panAndZoom(0, 0, zoomFactor, ...anchor);
    } else getCamera(canvas).panAndZoom(point[0] - previousPoint[0], point[1] - previousPoint[1]);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (pointsByPointerId.delete(event.pointerId) && event.type === "pointerup") {
      const { dragThreshold, hitRadius } =
        event.pointerType === "touch" ? TOUCH_TOLERANCES : MOUSE_TOLERANCES;
      if (dragDistance < dragThreshold) handlers.onSelect(...getEventPoint(event), hitRadius);
      else if (lassoPath) handlers.onLassoEnd(lassoPath);
    }
    lassoPath = null;
    handlers.onLassoMove(null);
  };
  canvas.onpointerleave = () => handlers.onHover();
  canvas.onwheel = (event) => {
    event.preventDefault();
    const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1);
    const zoomFactor = Math.exp(-deltaPixels / (event.ctrlKey ? 100 : 400));
    handlers.onHover();
    getCamera(canvas).panAndZoom(0, 0, zoomFactor, ...getEventPoint(event));
  };
  canvas.onkeydown = (event) => {
    const { panAndZoom, width, height } = getCamera(canvas);
    const runAction = {
      ArrowLeft: () => panAndZoom(PAN_STEP_PIXELS, 0),
      ArrowRight: () => panAndZoom(-PAN_STEP_PIXELS, 0),
      ArrowUp: () => panAndZoom(0, PAN_STEP_PIXELS),
      ArrowDown: () => panAndZoom(0, -PAN_STEP_PIXELS),
      "+": () => panAndZoom(0, 0, ZOOM_STEP),
      "=": () => panAndZoom(0, 0, ZOOM_STEP),
      "-": () => panAndZoom(0, 0, 1 / ZOOM_STEP),
      0: () => replaceView({ at: [] }),
      Enter: () => handlers.onSelect(width / 2, height / 2, Infinity),
      Escape: clearLasso,
    }[event.key];
    if (!runAction || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    runAction();
  };
}
