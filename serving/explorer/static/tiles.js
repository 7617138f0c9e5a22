// Lay out and draw non-overlapping thumbnails on the map.
// A tile is {row, x, y, halfWidth, halfHeight}, in CSS pixels, centred on (x, y).

import { model, overview } from "./collection.js";
import { toCssColour } from "./palette.js";
import { createElement } from "./shared/dom.js";
import { fetchThumbnailUrl } from "./thumbnails.js";

const IMAGE_CACHE_SIZE = 1500;
const BORDER_WIDTH = 3.5;
const MAX_OCCLUSION_TESTS = 1000;
const LOAD_DEBOUNCE_MS = 80;
const imagesByRow = new Map();
let loadTimer;

/** Return [halfWidth, halfHeight] of a tile, which grows with `camera.zoom`. */
function getTileHalfSize(camera) {
  const aspectRatio = model.picture ? model.picture[1] / model.picture[0] : 1;
  const halfSize = Math.min(44, (camera.width < 600 ? 15 : 21) * camera.zoom ** 0.3);
  return [halfSize * Math.sqrt(aspectRatio), halfSize / Math.sqrt(aspectRatio)];
}

/** Return whether (`x`, `y`) is inside `tile`, expanded by `marginX` and `marginY`. */
export const isPointInTile = (tile, x, y, marginX = BORDER_WIDTH, marginY = BORDER_WIDTH) =>
  Math.abs(tile.x - x) <= tile.halfWidth + marginX &&
  Math.abs(tile.y - y) <= tile.halfHeight + marginY;

/**
 * Return non-overlapping tiles for a subset of `rows`: in each grid cell, the row nearest to the
 * centre. The grid is in map coordinates and its resolution is quantised, so panning and small
 * zooms keep the same tiles.
 */
export function layOutTiles(camera, positions, rows) {
  const [halfWidth, halfHeight] = getTileHalfSize(camera);
  const getCellsPerUnit = (scale, halfSize) =>
    2 ** (Math.floor(4 * Math.log2(scale / (2.5 * halfSize + BORDER_WIDTH))) / 4);
  const cellsPerUnitX = getCellsPerUnit(camera.scaleX, halfWidth);
  const cellsPerUnitY = getCellsPerUnit(camera.scaleY, halfHeight);
  const [minX, minY] = camera.toMap(-3 * halfWidth, -3 * halfHeight);
  const [maxX, maxY] = camera.toMap(camera.width + 3 * halfWidth, camera.height + 3 * halfHeight);
  const minCellX = Math.floor(minX * cellsPerUnitX);
  const minCellY = Math.floor(minY * cellsPerUnitY);
  const gridWidth = Math.floor(maxX * cellsPerUnitX) - minCellX + 1;
  const gridHeight = Math.floor(maxY * cellsPerUnitY) - minCellY + 1;
  const nearestRows = new Int32Array(gridWidth * gridHeight).fill(-1);
  const squaredDistances = new Float32Array(nearestRows.length).fill(Infinity);
  for (let index = 0; index < rows.length; index++) {
    const x = positions[2 * rows[index]];
    const y = positions[2 * rows[index] + 1];
    if (x < minX || x > maxX || y < minY || y > maxY) continue;
    const cellX = Math.floor(x * cellsPerUnitX);
    const cellY = Math.floor(y * cellsPerUnitY);
    const cell = (cellY - minCellY) * gridWidth + cellX - minCellX;
    const squaredDistance =
      (x * cellsPerUnitX - cellX - 0.5) ** 2 + (y * cellsPerUnitY - cellY - 0.5) ** 2;
    if (squaredDistance < squaredDistances[cell]) {
      squaredDistances[cell] = squaredDistance;
      nearestRows[cell] = rows[index];
    }
  }
  const occupiedCells = [...nearestRows.keys()]
    .filter((cell) => nearestRows[cell] >= 0)
    .sort((a, b) => squaredDistances[a] - squaredDistances[b]);
  const spacing = 2 * BORDER_WIDTH + 2;
  const tiles = [];
  for (const cell of occupiedCells) {
    const row = nearestRows[cell];
    const [x, y] = camera.toCanvas(positions[2 * row], positions[2 * row + 1]);
    if (!tiles.some((tile) => isPointInTile(tile, x, y, halfWidth + spacing, halfHeight + spacing)))
      tiles.push({ row, x, y, halfWidth, halfHeight });
  }
  return tiles;
}

/** Return the enlarged tile of the selected `row`. */
export function createSelectedTile(camera, positions, row) {
  const [x, y] = camera.toCanvas(positions[2 * row], positions[2 * row + 1]);
  const [halfWidth, halfHeight] = getTileHalfSize(camera).map((halfSize) => halfSize + 8);
  return { row, x, y, halfWidth, halfHeight, isSelected: true };
}

async function loadImage(row) {
  const image = createElement("img", { src: await fetchThumbnailUrl(overview.ids[row]) });
  await image.decode();
  imagesByRow.set(row, image);
  if (imagesByRow.size > IMAGE_CACHE_SIZE) imagesByRow.delete(imagesByRow.keys().next().value);
}

function drawBorder(context, { x, y, halfWidth, halfHeight }, outset, colour) {
  const [width, height] = [2 * (halfWidth + outset), 2 * (halfHeight + outset)];
  context.fillStyle = colour;
  context.beginPath();
  context.roundRect(x - halfWidth - outset, y - halfHeight - outset, width, height, outset);
  context.fill();
}

/**
 * Draw the `tiles` whose images are cached. Load the others after `LOAD_DEBOUNCE_MS` without
 * another call, then call `onImagesLoaded`.
 */
export function drawTiles(context, tiles, rowColours, onImagesLoaded) {
  for (const { row, x, y, halfWidth, halfHeight, isSelected } of tiles) {
    const image = imagesByRow.get(row);
    if (!image) continue;
    const scale = Math.min(halfWidth / image.width, halfHeight / image.height);
    const box = { x, y, halfWidth: scale * image.width, halfHeight: scale * image.height };
    if (isSelected) {
      drawBorder(context, box, BORDER_WIDTH + 12, "#26211c30");
      drawBorder(context, box, BORDER_WIDTH + 5, "#26211c");
      drawBorder(context, box, BORDER_WIDTH + 2, "white");
    }
    drawBorder(context, box, BORDER_WIDTH, toCssColour(rowColours[row]));
    context.drawImage(
      image,
      x - box.halfWidth,
      y - box.halfHeight,
      2 * box.halfWidth,
      2 * box.halfHeight,
    );
  }
  const uncachedRows = tiles.map(({ row }) => row).filter((row) => !imagesByRow.has(row));
  clearTimeout(loadTimer);
  loadTimer = setTimeout(async () => {
    const results = await Promise.allSettled(uncachedRows.map(loadImage));
    if (results.some(({ status }) => status === "fulfilled")) onImagesLoaded();
  }, LOAD_DEBOUNCE_MS);
}

/**
 * Draw the dots that a tile of a different colour occludes. They go on the tile's border because
 * on the thumbnail they would look like the specimen's markings.
 */
export function drawOccludedDots(
  context,
  camera,
  tiles,
  { positions, rowColours, highlightedRows },
) {
  const [minX, minY] = camera.toMap(0, 0);
  const [maxX, maxY] = camera.toMap(camera.width, camera.height);
  const visibleRows = new Uint32Array(highlightedRows.length);
  let visibleCount = 0;
  for (let index = 0; index < highlightedRows.length; index++) {
    const row = highlightedRows[index];
    const x = positions[2 * row];
    const y = positions[2 * row + 1];
    if (x >= minX && x <= maxX && y >= minY && y <= maxY) visibleRows[visibleCount++] = row;
  }
  Object.assign(context, { strokeStyle: "white", lineWidth: 1 });
  const stride = Math.ceil(visibleCount / MAX_OCCLUSION_TESTS);
  for (let index = 0; index < visibleCount; index += stride) {
    const row = visibleRows[index];
    const [x, y] = camera.toCanvas(positions[2 * row], positions[2 * row + 1]);
    const occluder = tiles.findLast((tile) => isPointInTile(tile, x, y));
    if (!occluder || occluder.isSelected || rowColours[occluder.row] === rowColours[row]) continue;
    const borderY =
      occluder.y + (y < occluder.y ? -1 : 1) * (occluder.halfHeight + BORDER_WIDTH / 2);
    context.fillStyle = toCssColour(rowColours[row]);
    context.beginPath();
    context.arc(x, borderY, 4, 0, 2 * Math.PI);
    context.fill();
    context.stroke();
  }
}
