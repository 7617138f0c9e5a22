// Run a similarity search and render its hits.

import { fetchJson } from "./api.js";
import { createButton, createElement, createHint } from "./shared/dom.js";
import { selectSpecimen } from "./specimen.js";
import { createThumbnail } from "./thumbnails.js";

/** Create a caption for `file` that can wrap before ".", "_" and "/". */
function createCaption(file) {
  const parts = file.split(/(?=[._/])/).map((part) => [createElement("wbr"), part]);
  return createElement("small", { ariaHidden: true }, parts);
}

/** POST `query` to /v1/search and return a button per hit. `onWarnings` receives the warnings. */
export async function loadSearchResults(query, onWarnings = () => {}) {
  const { hits, warnings } = await fetchJson("search", query);
  onWarnings(warnings);
  if (!hits.length) return createHint("No other specimen matches.");
  return hits.map((hit) =>
    createButton(
      [createThumbnail(hit.id, hit.file), createCaption(hit.file)],
      () => selectSpecimen(hit.id),
      {
        className: "hit",
        title: `Similarity ${hit.similarity.toFixed(2)}`,
      },
    ),
  );
}
