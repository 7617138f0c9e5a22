// Entry point of the explorer page.

import { loadCollection, model } from "./collection.js";
import { createFileInput } from "./file-input.js";
import { getElement, renderAsync, setChildren } from "./shared/dom.js";
import { initSpecimenPanel } from "./specimen-panel.js";
import { createSpecimenSearch } from "./specimen-search.js";
import { selectSpecimen } from "./specimen.js";
import { initTabs } from "./tabs.js";
import { initViewValidation } from "./view-validation.js";

async function initPage() {
  await loadCollection();
  initViewValidation();
  getElement("recolouring-notice").textContent = model.recolouring_notice;
  const [height, width] = model.picture ?? [1, 1];
  document.body.style.setProperty("--aspect-ratio", `${width} / ${height}`);
  document.querySelector("main").hidden = false;
  setChildren(
    getElement("sources"),
    createSpecimenSearch("Find a specimen", selectSpecimen),
    createFileInput(),
  );
  initTabs();
  initSpecimenPanel();
}

renderAsync(getElement("start"), initPage, "Opening the collection…");
