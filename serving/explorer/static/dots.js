// Rasterise one dot per item into an ImageData, which is much faster than a canvas path per item.

import { clamp } from "./shared/math.js";

const WHITE = 0xffffffff;
let imageData;

/** Return an antialiased disc: a buffer offset and an alpha out of 256 for each of its pixels. */
function buildDiscKernel(radius, imageWidth) {
  const [offsets, alphas, extent] = [[], [], Math.ceil(radius)];
  for (let y = -extent; y <= extent; y++) {
    for (let x = -extent; x <= extent; x++) {
      const coverage = Math.min(1, radius + 0.5 - Math.hypot(x, y));
      if (coverage < 0.1) continue;
      offsets.push(y * imageWidth + x);
      alphas.push(Math.round(220 * coverage));
    }
  }
  return { offsets: Int32Array.from(offsets), alphas: Int32Array.from(alphas), extent };
}

/**
 * Clear the canvas and draw the dots.
 * @param {CanvasRenderingContext2D} context
 * @param {object} camera From `getCamera`.
 * @param {Float32Array} positions Interleaved x and y per row.
 * @param {Array[]} layers [rows, colours] pairs, back to front. `colours` is one packed colour or
 *   an array indexed by row.
 */
export function drawDots(context, camera, positions, layers) {
  const { width, height } = context.canvas;
  if (imageData?.width !== width || imageData.height !== height)
    imageData = context.createImageData(width, height);
  const pixels = new Uint32Array(imageData.data.buffer).fill(WHITE);
  const pixelRatio = width / camera.width;
  const [offsetX, offsetY] = [camera.offsetX * pixelRatio, camera.offsetY * pixelRatio];
  const [scaleX, scaleY] = [camera.scaleX * pixelRatio, camera.scaleY * pixelRatio];
  const radius = clamp((200 * camera.zoom ** 0.6) / Math.sqrt(positions.length), 0.9, 4);
  const { offsets, alphas, extent } = buildDiscKernel(radius * pixelRatio, width);
  for (const [rows, colours] of layers) {
    const isUniformColour = typeof colours === "number";
    for (let index = 0; index < rows.length; index++) {
      const row = rows[index];
      const x = Math.round(offsetX + positions[2 * row] * scaleX);
      const y = Math.round(offsetY + positions[2 * row + 1] * scaleY);
      if (x < extent || y < extent || x >= width - extent || y >= height - extent) continue;
      const colour = isUniformColour ? colours : colours[row];
      // Red and blue share one multiplication: the masked byte above each holds its overflow.
      const redBlue = colour & 0xff00ff;
      const green = colour & 0xff00;
      for (let kernelIndex = 0; kernelIndex < offsets.length; kernelIndex++) {
        const pixelIndex = y * width + x + offsets[kernelIndex];
        const background = pixels[pixelIndex];
        const alpha = alphas[kernelIndex];
        pixels[pixelIndex] =
          0xff000000 |
          (((Math.imul(redBlue, alpha) + Math.imul(background & 0xff00ff, 256 - alpha)) >>> 8) &
            0xff00ff) |
          (((green * alpha + (background & 0xff00) * (256 - alpha)) >>> 8) & 0xff00);
      }
    }
  }
  context.putImageData(imageData, 0, 0);
}
