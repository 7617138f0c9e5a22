// Fetch thumbnails in batches. A plain <img> request could not send the Authorization header.

import { fetchJson, memoiseAsync } from "./api.js";
import { createElement } from "./shared/dom.js";
import { toJpegUrl } from "./shared/format.js";

const MAX_BATCH_SIZE = 256;
const CACHE_SIZE = 3000;
let pendingBatch;

/** Add `id` to the batch that is sent in the next microtask. */
function enqueueThumbnail(id) {
  if (!pendingBatch || pendingBatch.ids.length === MAX_BATCH_SIZE) {
    const batch = (pendingBatch = { ids: [] });
    batch.response = Promise.resolve().then(() => {
      pendingBatch = null;
      return fetchJson("explorer/thumbnails", { ids: batch.ids });
    });
  }
  const index = pendingBatch.ids.push(id) - 1;
  return pendingBatch.response.then(({ images }) => {
    if (!images[index]) throw new Error("This specimen has been removed.");
    return toJpegUrl(images[index]);
  });
}

/** Fetch the data URL of the thumbnail for an item id. Rejects if the item has been removed. */
export const fetchThumbnailUrl = memoiseAsync(enqueueThumbnail, CACHE_SIZE);

/** Create an <img> that loads the thumbnail of item `id`. On failure its title is the error. */
export function createThumbnail(id, alt) {
  const image = createElement("img.thumbnail", { alt });
  fetchThumbnailUrl(id).then(
    (url) => (image.src = url),
    (error) => (image.title = error.message),
  );
  return image;
}
