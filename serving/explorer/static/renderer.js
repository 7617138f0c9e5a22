// Render the map at most once per animation frame, and hit-test it.

import { getCamera } from "./camera.js";
import { drawDots } from "./dots.js";
import { DIMMED_COLOUR } from "./palette.js";
import {
  createSelectedTile,
  drawOccludedDots,
  drawTiles,
  isPointInTile,
  layOutTiles,
} from "./tiles.js";
import { view } from "./view-state.js";

function drawLasso(context, vertices) {
  context.beginPath();
  for (const vertex of vertices) context.lineTo(...vertex);
  context.closePath();
  Object.assign(context, { strokeStyle: "#b4500f", fillStyle: "#b4500f10", lineWidth: 1.5 });
  context.fill();
  context.stroke();
}

function drawCrosshair(context, x, y) {
  context.fillStyle = "#26211c";
  context.fillRect(x - 12, y - 1, 24, 2);
  context.fillRect(x - 1, y - 12, 2, 24);
}

/**
 * Create the renderer of `canvas`. Its `updateScene(changes)` schedules a frame and accepts:
 * - `space`, `positions` and `rowColours`: the embedding space and its per-row data;
 * - `filteredRows`: the rows that can be hit;
 * - `highlightedRows` and `dimmedRows`: the rows drawn in colour, and all others;
 * - `selectedRow`: a row, or -1;
 * - `lassoPath`: the lasso being dragged, in pixels, or null.
 * @returns {{updateScene: Function, findRowAt: Function}}
 */
export function createRenderer(canvas) {
  const context = canvas.getContext("2d", { alpha: false });
  const scene = { selectedRow: -1 };
  let tiles = [];
  let frameRequestId;

  function renderFrame() {
    frameRequestId = null;
    const camera = getCamera(canvas);
    if (!camera.width || !camera.height) return;
    const pixelRatio = Math.min(2, devicePixelRatio);
    const [width, height] = [camera.width, camera.height].map((size) =>
      Math.ceil(size * pixelRatio),
    );
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    const { positions, rowColours, highlightedRows, dimmedRows, selectedRow, lassoPath } = scene;
    if (!positions) return drawDots(context, camera, [], []);
    drawDots(context, camera, positions, [
      [dimmedRows, DIMMED_COLOUR],
      [highlightedRows, rowColours],
    ]);
    context.setTransform(pixelRatio, 0, 0, pixelRatio, 0, 0);
    const lasso = view.lassoed === scene.space ? view.lasso : [];
    drawLasso(
      context,
      lassoPath ??
        lasso.flatMap((x, index) => (index % 2 ? [] : [camera.toCanvas(x, lasso[index + 1])])),
    );
    tiles = view.dots ? [] : layOutTiles(camera, positions, highlightedRows);
    if (selectedRow >= 0) tiles.push(createSelectedTile(camera, positions, selectedRow));
    drawTiles(context, tiles, rowColours, updateScene);
    if (!view.dots) drawOccludedDots(context, camera, tiles, scene);
    if (canvas.matches(":focus-visible"))
      drawCrosshair(context, camera.width / 2, camera.height / 2);
  }

  function updateScene(changes) {
    Object.assign(scene, changes);
    frameRequestId ??= requestAnimationFrame(renderFrame);
  }

  /** Return the row of the tile at (`x`, `y`), else the nearest within `hitRadius`, else -1. */
  function findRowAt(x, y, hitRadius) {
    const { positions, filteredRows } = scene;
    if (!positions) return -1;
    const hitTile = tiles.findLast((tile) => isPointInTile(tile, x, y));
    if (hitTile) return hitTile.row;
    const { offsetX, offsetY, scaleX, scaleY } = getCamera(canvas);
    let [nearestRow, minSquaredDistance] = [-1, hitRadius ** 2];
    for (const row of filteredRows) {
      const squaredDistance =
        (offsetX + positions[2 * row] * scaleX - x) ** 2 +
        (offsetY + positions[2 * row + 1] * scaleY - y) ** 2;
      if (squaredDistance < minSquaredDistance)
        [nearestRow, minSquaredDistance] = [row, squaredDistance];
    }
    return nearestRow;
  }

  new ResizeObserver(() => updateScene()).observe(canvas);
  canvas.onfocus = canvas.onblur = () => updateScene();
  return { updateScene, findRowAt };
}
