// Free-text queries: the Text tab, and the form that the Edit tab reuses.

import { loadSearchResults } from "./search-results.js";
import { createElement, createHint, getElement, renderAsync, setChildren } from "./shared/dom.js";
import { pushView, view, watchView } from "./view-state.js";

const HIT_COUNT = 24;

/**
 * Create a form that submits its inputs to the view state.
 * @param {Object<string, string>} labelsByField An input's label for each `view` field.
 * @returns {{element: HTMLFormElement, syncWithView: Function}}
 */
export function createTextForm(labelsByField) {
  const fieldInputs = Object.entries(labelsByField).map(([field, label]) => [
    field,
    createElement("input", { type: "search", placeholder: label, ariaLabel: label }),
  ]);
  function onsubmit(event) {
    event.preventDefault();
    pushView(Object.fromEntries(fieldInputs.map(([field, input]) => [field, input.value.trim()])));
  }
  const inputs = fieldInputs.map(([, input]) => input);
  return {
    element: createElement(
      "form.row.text-form",
      { onsubmit },
      inputs,
      createElement("button", {}, "Search"),
    ),
    syncWithView: () => fieldInputs.forEach(([field, input]) => (input.value = view[field])),
  };
}

/** Build the Text tab and subscribe it to `view.text`. Call once. */
export function initTextSearchTab() {
  const form = createTextForm({ text: "What the image shows" });
  const hitContainer = createElement("div.hits");
  setChildren(
    getElement("words"),
    createElement("h2", {}, "Search by text"),
    form.element,
    hitContainer,
  );
  watchView(["text"], () => {
    form.syncWithView();
    if (view.text)
      renderAsync(hitContainer, () => loadSearchResults({ text: view.text, k: HIT_COUNT }));
    else
      renderAsync(hitContainer, () => createHint("Describe an image, as in “a red bus at night”."));
  });
}
