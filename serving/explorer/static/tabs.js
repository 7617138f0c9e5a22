// The tab bar. It lists the tabs that the model supports, and builds each when it is first shown.

import { model } from "./collection.js";
import { createEditTab } from "./edit-tab.js";
import { createGenerateTab } from "./generate-tab.js";
import { initMapTab } from "./map-tab.js";
import { createToggleGroup, getElement, renderAsync, setChildren } from "./shared/dom.js";
import { createEmptyState } from "./specimen-search.js";
import { fetchSpecimen } from "./specimen.js";
import { initTextSearchTab } from "./text-search.js";
import { pushView, view, watchView } from "./view-state.js";

// Both tables are keyed by the value of `view.tab`, which is also the id of the tab's section.
const TAB_INITIALISERS = { map: initMapTab, words: initTextSearchTab };
const SPECIMEN_TABS = {
  draw: {
    createContent: createGenerateTab,
    emptyTitle: "Nothing to generate yet",
    emptyText: "Choose a specimen, and move its 40 codes or mix it with another.",
  },
  edit: {
    createContent: createEditTab,
    emptyTitle: "Nothing to edit yet",
    emptyText: "Choose a specimen, and ask for one like it with other labels.",
  },
};

function renderSpecimenTab(tabId) {
  const { createContent, emptyTitle, emptyText } = SPECIMEN_TABS[tabId];
  renderAsync(getElement(tabId), async (isCurrent) => {
    const { item } = view;
    if (!item) return createEmptyState(emptyTitle, emptyText);
    const specimen = await fetchSpecimen(item);
    if (specimen.verdict === "blank") return createEmptyState(emptyTitle, emptyText);
    const isActive = () => isCurrent() && view.item === item;
    const watchWhileSelected = (fieldNames, onChange) => watchView(fieldNames, onChange, isActive);
    return isActive() && createContent(specimen, watchWhileSelected);
  });
}

/** Build the tab bar and show the tab in `view.tab`. Call once. */
export function initTabs() {
  const availableTabs = [
    ["map", "Map"],
    model.picture && ["draw", "Generate"],
    (model.label_columns.length || model.reads_words) && ["edit", "Edit"],
    model.reads_words && ["words", "Text"],
  ].filter(Boolean);
  const tabToggles = createToggleGroup("View", availableTabs, (tab) => pushView({ tab }));
  const builtTabIds = new Set();
  if (availableTabs.length > 1) setChildren(getElement("tabs"), tabToggles.element);
  watchView(["item"], () => Object.keys(SPECIMEN_TABS).forEach((id) => builtTabIds.delete(id)));
  watchView(["tab", "item"], () => {
    const tabId = availableTabs.some(([id]) => id === view.tab) ? view.tab : "map";
    tabToggles.setValue(tabId);
    for (const section of document.querySelectorAll("main > section"))
      section.hidden = section.id !== tabId;
    if (!builtTabIds.has(tabId)) (TAB_INITIALISERS[tabId] ?? renderSpecimenTab)(tabId);
    builtTabIds.add(tabId);
  });
}
