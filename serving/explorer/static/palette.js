// Map column values to colours. A packed colour is the little-endian integer of its RGBA bytes.

import { clamp } from "./shared/math.js";

const packColour = (hex) =>
  parseInt(`ff${hex.slice(4, 6)}${hex.slice(2, 4)}${hex.slice(0, 2)}`, 16);
const unpackColour = (colour) => [0, 8, 16].map((shift) => (colour >> shift) & 255);

/** Convert the packed `colour` to a CSS colour. */
export const toCssColour = (colour) => `rgb(${unpackColour(colour)})`;

const NAMED_COLOURS = {
  blue: "2f7ab9",
  orange: "ee8a22",
  green: "3a9d4b",
  red: "d23b3b",
  purple: "8e63bd",
  brown: "8c564b",
  pink: "e377c2",
  yellow: "c4b414",
};
const PALETTE = [
  ...Object.values(NAMED_COLOURS),
  ..."17becf 393b79 637939 843c39 7b4173 9ec1e6 ffbb78 98df8a ff9896 c5b0d5".split(" "),
].map(packColour);
export const DEFAULT_COLOUR = packColour("857f77");
export const MISSING_COLOUR = packColour("c4bfb7");
export const DIMMED_COLOUR = packColour("ebe8e2");

const VIRIDIS_STOPS = "440154 3b528b 21918c 5ec962 e8d21d"
  .split(" ")
  .map(packColour)
  .map(unpackColour);
/** 256 packed colours for numeric columns. */
export const COLOUR_MAP = Uint32Array.from({ length: 256 }, (_, index) => {
  const position = (index / 256) * (VIRIDIS_STOPS.length - 1);
  const [lowerStop, upperStop] = VIRIDIS_STOPS.slice(Math.floor(position));
  const [red, green, blue] = lowerStop.map(
    (value, channel) => value + (upperStop[channel] - value) * (position % 1),
  );
  return (255 << 24) | (blue << 16) | (green << 8) | red;
});

/** Assign `PALETTE` to the most frequent classes. A class in `NAMED_COLOURS` gets that colour. */
function assignClassColours(classes, classCounts) {
  if (`${classes}` === "no,yes") return [MISSING_COLOUR, PALETTE[3]];
  const frequentIndices = [...classes.keys()]
    .sort((a, b) => classCounts[b] - classCounts[a])
    .slice(0, PALETTE.length);
  const colours = classes.map(() => DEFAULT_COLOUR);
  const unusedColours = new Set(PALETTE);
  const isColourName = (index) => Object.hasOwn(NAMED_COLOURS, classes[index]);
  for (const index of frequentIndices.sort((a, b) => isColourName(b) - isColourName(a) || a - b)) {
    colours[index] = isColourName(index)
      ? packColour(NAMED_COLOURS[classes[index]])
      : unusedColours.values().next().value;
    unusedColours.delete(colours[index]);
  }
  return colours;
}

/**
 * Compute a packed colour per row for a column from `fetchColumn`.
 * @returns {object} `rowColours` and `missingCount`. A categorical column adds `classColours` and
 *   `classCounts`; a numeric one adds `min` and `max`, its 1st and 99th percentiles.
 */
export function computeColourScale({ classes, values }) {
  const validValues = values.filter((value) => !Number.isNaN(value));
  const colourRows = (getColour) =>
    new Uint32Array(values.length).map((_, row) =>
      Number.isNaN(values[row]) ? MISSING_COLOUR : getColour(values[row]),
    );
  const missingCount = values.length - validValues.length;
  if (classes.length) {
    const classCounts = classes.map(() => 0);
    for (const value of validValues) classCounts[value]++;
    const classColours = assignClassColours(classes, classCounts);
    return {
      rowColours: colourRows((value) => classColours[value]),
      classColours,
      classCounts,
      missingCount,
    };
  }
  validValues.sort();
  const [min, max] = [0.01, 0.99].map(
    (quantile) => validValues[Math.floor(quantile * validValues.length)] ?? 0,
  );
  const toColourIndex = (value) =>
    clamp(Math.floor((256 * (value - min)) / (max - min || 1)), 0, 255);
  return {
    rowColours: colourRows((value) => COLOUR_MAP[toColourIndex(value)]),
    min,
    max,
    missingCount,
  };
}
