// Select a specimen by file name or at random.

import { overview } from "./collection.js";
import { createButton, createElement, setChildren } from "./shared/dom.js";
import { getRandomItemId, selectSpecimen } from "./specimen.js";

const MAX_SUGGESTIONS = 12;
let lowerCaseNames;
let datalistCount = 0;

/** Return the rows whose file name contains `text`, ignoring case, with exact matches first. */
function findMatchingRows(text) {
  const query = text.trim().toLowerCase();
  lowerCaseNames ??= overview.files.map((file) => file.toLowerCase());
  const rows = query
    ? [...lowerCaseNames.keys()].filter((row) => lowerCaseNames[row].includes(query))
    : [];
  return rows.sort((a, b) => (lowerCaseNames[b] === query) - (lowerCaseNames[a] === query));
}

/** Create a search form that calls `onSelect(itemId)`. Enter cycles through the matches. */
export function createSpecimenSearch(label, onSelect) {
  const datalist = createElement("datalist", { id: `names-${datalistCount++}` });
  const matchStatus = createElement("output.hint");
  const input = createElement("input", { type: "search", placeholder: label, ariaLabel: label });
  let matchingRows = [];
  let selectionCount = 0;
  const formatMatchCount = () => matchingRows.length.toLocaleString("en");
  function selectNextMatch() {
    if (!matchingRows.length) return;
    const index = selectionCount++ % matchingRows.length;
    setChildren(matchStatus, `${index + 1} of ${formatMatchCount()}`);
    onSelect(overview.ids[matchingRows[index]]);
  }
  input.setAttribute("list", datalist.id);
  input.oninput = (event) => {
    matchingRows = findMatchingRows(input.value);
    selectionCount = 0;
    const options = matchingRows
      .slice(0, MAX_SUGGESTIONS)
      .map((row) => createElement("option", { value: overview.files[row] }));
    setChildren(datalist, options);
    const noun = matchingRows.length === 1 ? "match" : "matches";
    setChildren(matchStatus, input.value.trim() && `${formatMatchCount()} ${noun}`);
    // Selecting a datalist option gives this inputType, or none, depending on the browser.
    if ((event.inputType ?? "insertReplacementText") === "insertReplacementText") selectNextMatch();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    selectNextMatch();
  };
  const randomButton = createButton("Random", () => onSelect(getRandomItemId()), {
    type: "button",
  });
  return createElement(
    "form.row.specimen-search",
    { onsubmit },
    input,
    datalist,
    matchStatus,
    randomButton,
  );
}

/** Create the placeholder that is shown while no specimen is selected. */
export const createEmptyState = (title, text) =>
  createElement(
    "div.empty",
    {},
    createElement("h2", {}, title),
    createElement("p", {}, text),
    createButton("Take one at random", () => selectSpecimen(getRandomItemId())),
  );
