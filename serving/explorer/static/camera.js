// Transforms between map coordinates, in [0, 1], and the canvas's CSS pixels.

import { clamp } from "./shared/math.js";
import { replaceView, view } from "./view-state.js";

const MAX_ZOOM = 512;
const MARGIN_PIXELS = 40;

/**
 * Return a snapshot of the camera for `view.at` and the current size of `canvas`.
 * A map point (x, y) is at the pixel (offsetX + x * scaleX, offsetY + y * scaleY).
 */
export function getCamera(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const [centreX = 0.5, centreY = 0.5, requestedZoom = 1] = view.at;
  const zoom = clamp(requestedZoom, 1, MAX_ZOOM);
  // t-SNE preserves neighbourhoods but not distances, so the axes can be scaled independently.
  const [scaleX, scaleY] = [width, height].map(
    (size) => Math.max(1, size - 2 * MARGIN_PIXELS) * zoom,
  );
  const [offsetX, offsetY] = [width / 2 - centreX * scaleX, height / 2 - centreY * scaleY];
  const toMap = (pixelX, pixelY) => [(pixelX - offsetX) / scaleX, (pixelY - offsetY) / scaleY];
  const toCanvas = (mapX, mapY) => [offsetX + mapX * scaleX, offsetY + mapY * scaleY];

  /** Pan by (`deltaX`, `deltaY`) pixels and zoom by `zoomFactor` about the anchor pixel. */
  function panAndZoom(deltaX, deltaY, zoomFactor = 1, anchorX = width / 2, anchorY = height / 2) {
    const newZoom = clamp(zoom * zoomFactor, 1, MAX_ZOOM);
    const [mapX, mapY] = toMap(anchorX - deltaX, anchorY - deltaY);
    const newCentre = [
      mapX + ((width / 2 - anchorX) / scaleX) * (zoom / newZoom),
      mapY + ((height / 2 - anchorY) / scaleY) * (zoom / newZoom),
    ];
    replaceView({ at: [...newCentre.map((coordinate) => clamp(coordinate, 0, 1)), newZoom] });
  }

  /** Centre the camera on (`mapX`, `mapY`) unless that point is already visible. */
  function panIntoView(mapX, mapY) {
    const [pixelX, pixelY] = toCanvas(mapX, mapY);
    if (Math.min(pixelX, pixelY, width - pixelX, height - pixelY) < MARGIN_PIXELS / 2)
      replaceView({ at: zoom === 1 ? [] : [mapX, mapY, zoom] });
  }
  return {
    width,
    height,
    zoom,
    scaleX,
    scaleY,
    offsetX,
    offsetY,
    toMap,
    toCanvas,
    panAndZoom,
    panIntoView,
  };
}
