// Photographs that the user has added. Each is sent to the server only when it is selected.

import { fetchJson } from "./api.js";
import { model } from "./collection.js";
import { toJpegUrl } from "./shared/format.js";

const KEY_PREFIX = "photo-";
const MULTIPART_OVERHEAD_BYTES = 2 ** 16;
// Prevents a key in a URL from before a reload from matching a new upload.
const PAGE_LOAD_ID = Date.now().toString(36);

/** File objects by upload key. */
export const uploads = new Map();

/** Return whether `key` is an upload key rather than an item id. */
export const isUploadKey = (key) => key.startsWith(KEY_PREFIX);

/** Add `file` to `uploads` and return its key, which identifies it in `view.item`. */
export function addUpload(file) {
  const key = `${KEY_PREFIX}${PAGE_LOAD_ID}-${uploads.size}`;
  uploads.set(key, file);
  return key;
}

async function readIntoMemory(file) {
  if (file.size > model.limits.body - MULTIPART_OVERHEAD_BYTES)
    throw new Error(
      `${file.name} exceeds the limit of ${model.limits.body / 2 ** 20} MiB. Scale it down.`,
    );
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`Cannot read ${file.name}. If it is a directory, drop the files in it.`);
  });
  return new File([bytes], file.name);
}

/**
 * Send the upload `key` for analysis, and return it with the fields of a collection item.
 * @throws {Error} If `key` is unknown, or the file is unreadable or too large.
 */
export async function fetchUploadedSpecimen(key) {
  if (!uploads.has(key))
    throw new Error("A URL cannot hold a photograph. Drop it on this page again.");
  const image = await readIntoMemory(uploads.get(key));
  const analysis = await fetchJson("explorer/photograph", { images: image });
  return {
    ...analysis,
    file: image.name,
    verdict: analysis.verdicts[0],
    preview: toJpegUrl(analysis.preview),
    thumbnail: toJpegUrl(analysis.thumbnail),
    query: { image },
    labels: [],
    columns: {},
  };
}
