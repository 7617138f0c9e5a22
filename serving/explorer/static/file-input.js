// Accept photographs from the file chooser or by drag and drop, and list them.

import { createButton, createElement, createHint, getElement, setChildren } from "./shared/dom.js";
import { selectSpecimen } from "./specimen.js";
import { addUpload, uploads } from "./uploads.js";
import { view, watchView } from "./view-state.js";

/**
 * Create the file input and its button, and install the document's drop handlers.
 * The input has no `accept` filter because only the server knows which formats it can decode.
 */
export function createFileInput() {
  const input = createElement("input", { type: "file", multiple: true, hidden: true });
  const status = createElement("div", { role: "status" });
  const chipList = createElement("div.chips");
  function addFiles(files) {
    const keys = [...files].map(addUpload);
    for (const key of keys) {
      const properties = { className: "chip", value: key };
      chipList.append(createButton(uploads.get(key).name, () => selectSpecimen(key), properties));
    }
    setChildren(status, createHint(`Your ${uploads.size} photographs. Press one to open it.`));
    getElement("photographs").hidden = uploads.size < 2;
    if (keys.length) selectSpecimen(keys[0]);
  }
  input.onchange = () => {
    addFiles(input.files);
    input.value = "";
  };
  installDropHandlers(addFiles);
  setChildren(getElement("photographs"), status, chipList);
  watchView(["item"], () => {
    for (const chip of chipList.children) chip.ariaPressed = chip.value === view.item;
  });
  const labels = [
    createElement("span.wide", {}, "Open photographs"),
    createElement("span.narrow", {}, "Photo"),
  ];
  return [input, createButton(labels, () => input.click())];
}

function installDropHandlers(onFiles) {
  const setOverlayVisible = (isVisible) => document.body.classList.toggle("dropping", isVisible);
  document.ondragover = (event) => {
    const hasFiles = event.dataTransfer.types.includes("Files");
    event.preventDefault();
    event.dataTransfer.dropEffect = hasFiles ? "copy" : "none";
    setOverlayVisible(hasFiles);
  };
  document.ondragleave = () => setOverlayVisible(false);
  document.ondrop = (event) => {
    event.preventDefault();
    setOverlayVisible(false);
    onFiles(event.dataTransfer.files);
  };
}
