// Remove unknown spaces, columns and labels from the view state, and report them.

import { model, overview } from "./collection.js";
import { createAlert, createButton, getElement, setChildren } from "./shared/dom.js";
import { replaceView, view, watchView } from "./view-state.js";

/** Call before any other `watchView`, so that later subscribers see only valid values. */
export function initViewValidation() {
  const rulesByField = {
    space: ["level", model.spaces],
    lassoed: ["level", model.spaces],
    colour: ["colouring", overview.colourings],
    with: ["label", model.labels],
    without: ["label", model.labels],
  };
  watchView(Object.keys(rulesByField), () => {
    const corrections = {};
    const invalidDescriptions = new Set();
    for (const [field, [noun, allowedValues]] of Object.entries(rulesByField)) {
      const values = [view[field]].flat().filter(Boolean);
      const invalidValues = values.filter((value) => !allowedValues.includes(value));
      for (const value of invalidValues) invalidDescriptions.add(`${noun} “${value}”`);
      if (!invalidValues.length) continue;
      const validValues = values.filter((value) => allowedValues.includes(value));
      corrections[field] = Array.isArray(view[field]) ? validValues : "";
    }
    if (!invalidDescriptions.size) return;
    replaceView(corrections);
    const invalidText = [...invalidDescriptions].join(" and no ");
    const message = `This model has no ${invalidText}. The rest of the URL was applied.`;
    const closeButton = createButton("Close", () => setChildren(getElement("notice")));
    setChildren(getElement("notice"), createAlert(message, closeButton));
  });
}
