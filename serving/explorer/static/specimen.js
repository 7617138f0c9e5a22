// Load and select specimens. A specimen is a collection item or an uploaded photograph.

import { fetchJson, memoiseAsync } from "./api.js";
import { CODES_PER_LEVEL, LEVELS, overview } from "./collection.js";
import { createElement } from "./shared/dom.js";
import { createThumbnail } from "./thumbnails.js";
import { fetchUploadedSpecimen, isUploadKey } from "./uploads.js";
import { pushView, view } from "./view-state.js";

const EMPTY_EDIT_FIELDS = {
  set: [],
  partner: "",
  shares: [],
  with: [],
  without: [],
  gained: "",
  lost: "",
};
const selectionListeners = [];

/** Return the id of a uniformly sampled item on the map. */
export const getRandomItemId = () => overview.ids[Math.floor(Math.random() * overview.ids.length)];

/** Reshape `values`, one per code, from (40) to (4, 10). */
export const splitByLevel = (values) =>
  LEVELS.map((_, index) => values.slice(index * CODES_PER_LEVEL, (index + 1) * CODES_PER_LEVEL));

/** Select the item id or upload key `key`. Selecting a different specimen discards the edits. */
export function selectSpecimen(key) {
  if (key !== view.item) pushView({ item: key, ...EMPTY_EDIT_FIELDS });
  for (const listener of selectionListeners) listener(key);
}

/** Call `listener(key)` after each `selectSpecimen`. URL navigation does not trigger it. */
export const addSelectionListener = (listener) => selectionListeners.push(listener);

async function fetchCollectionItem(id) {
  const item = await fetchJson(`items/${encodeURIComponent(id)}`).catch((error) => {
    if (error.status !== 404) throw error;
    throw new Error("The URL names a specimen that is not in the collection. Choose another.");
  });
  return { ...item, query: { item: id }, warnings: [] };
}

/**
 * Fetch the specimen with the item id or upload key `key`. Its `codes` are flat, or undefined if
 * the model has no ladder, and its `query` identifies it in a search request.
 */
export const fetchSpecimen = memoiseAsync(async (key) => {
  const specimen = await (isUploadKey(key) ? fetchUploadedSpecimen(key) : fetchCollectionItem(key));
  return { ...specimen, codes: specimen.codes?.flat() };
}, 8);

/** Create an <img> of a specimen after preprocessing. */
export const createSpecimenImage = ({ id, file, thumbnail }, alt = file) =>
  id ? createThumbnail(id, alt) : createElement("img", { src: thumbnail, alt });

/** Return the labels of `specimen` in `column`: from its table row if any, otherwise predicted. */
export function getSpecimenLabels(specimen, column) {
  const tableLabels = column.labels.filter((label) => specimen.labels.includes(label));
  const { probabilities } = specimen;
  if (tableLabels.length || !Object.keys(probabilities).length) return tableLabels;
  if (!column.exclusive) return column.labels.filter((label) => probabilities[label] > 0.5);
  return [
    column.labels.reduce((best, label) =>
      probabilities[label] > probabilities[best] ? label : best,
    ),
  ];
}
