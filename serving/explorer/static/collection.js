// Model metadata and per-item map data. A "row" is an index into `overview.ids`.

import { fetchJson, memoiseAsync } from "./api.js";
import { createElement } from "./shared/dom.js";

/** The response of /v1/model, set by `loadCollection`. */
export const model = {};
/** The response of /v1/explorer/census, set by `loadCollection`. */
export const overview = {};
export const LEVELS = ["z1", "z2", "z3", "z4"];
export const CODES_PER_LEVEL = 10;
const LEVEL_SCALES = { z1: "finest", z2: "fine", z3: "coarse", z4: "coarsest" };

/** Return the display name of the embedding space `space`. */
export const formatSpaceName = (space) =>
  space in LEVEL_SCALES
    ? `${space} ${LEVEL_SCALES[space]}`
    : space === "ladder"
      ? "all codes"
      : space;

/** Create a heading for `level`, one of `LEVELS`. */
export const createLevelHeading = (level) =>
  createElement("h4", {}, level, " ", createElement("small", {}, LEVEL_SCALES[level]));

/** Fetch `model` and `overview`. */
export async function loadCollection() {
  Object.assign(model, await fetchJson("model"));
  Object.assign(overview, await fetchJson("explorer/census"));
}

/** Return all row indices as a Uint32Array. */
export const getAllRows = () => new Uint32Array(overview.ids.length).map((_, row) => row);

const fetchMapData = (route, query) =>
  fetchJson(`explorer/${route}?${new URLSearchParams({ ...query, edition: overview.edition })}`);

function decodeTypedArray(base64, ArrayType) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return new ArrayType(bytes.buffer);
}

/** Fetch the 2D layout of `space`: a Float32Array of interleaved x and y per row, in [0, 1]. */
export const fetchPositions = memoiseAsync(async (space) => {
  const { places: encodedPositions } = await fetchMapData("places", { space });
  return new Float32Array(decodeTypedArray(encodedPositions, Uint16Array)).map(
    (value) => value / 65535,
  );
}, 8);

/**
 * Fetch the colour-by column `name` as {name, classes, values}. `values` has a class index per
 * row, or a number if `classes` is empty. Missing values are NaN.
 */
export const fetchColumn = memoiseAsync(async (name) => {
  const { classes, values } = await fetchMapData("colouring", { name });
  return { name, classes, values: decodeTypedArray(values, Float32Array) };
}, 32);

/** Fetch {scores, best}: how well each level separates the column `name`, and the best levels. */
export const fetchSeparation = memoiseAsync((name) => fetchMapData("separation", { name }), 32);
