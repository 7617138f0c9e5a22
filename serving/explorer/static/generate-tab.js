// The Generate tab: decode a specimen's codes after slider edits and mixing with a partner.

import { fetchJson } from "./api.js";
import { createCodeSliders, getCodeOverrides, getOverridesOutsideLevel } from "./code-sliders.js";
import { CODES_PER_LEVEL, LEVELS, formatSpaceName } from "./collection.js";
import { createExportControls } from "./export-controls.js";
import {
  createButton,
  createElement,
  createErrorAlert,
  createFigure,
  createHint,
  renderAsync,
  setChildren,
} from "./shared/dom.js";
import { formatPercent, toPngUrl } from "./shared/format.js";
import { clamp } from "./shared/math.js";
import { createSpecimenSearch } from "./specimen-search.js";
import { createSpecimenImage, fetchSpecimen, splitByLevel } from "./specimen.js";
import { pushView, view } from "./view-state.js";

const getMixWeight = (levelIndex) => clamp(view.shares[levelIndex] ?? 0, 0, 1);

/** At most one decode request is in flight. The next one uses the latest `getCodes()`. */
function createPreview(getCodes) {
  const image = createElement("img.generated", { alt: "Generated image" });
  const errorContainer = createElement("div");
  let isDecoding = false;
  let displayedCodesKey;
  async function updateImage() {
    if (isDecoding) return;
    isDecoding = image.ariaBusy = true;
    try {
      for (let codes = getCodes(); `${codes}` !== displayedCodesKey; codes = getCodes()) {
        const { images } = await fetchJson("decode", { codes: [splitByLevel(codes)] });
        image.src = toPngUrl(images[0]);
        displayedCodesKey = `${codes}`;
      }
      setChildren(errorContainer);
    } catch (error) {
      setChildren(errorContainer, createErrorAlert(error, updateImage));
    }
    isDecoding = image.ariaBusy = false;
  }
  return { image, errorContainer, updateImage };
}

function createMixSliders() {
  const sliders = LEVELS.map((level, levelIndex) => {
    const input = createElement("input", {
      type: "range",
      min: 0,
      max: 1,
      step: 0.05,
      ariaLabel: `Share of ${level}`,
    });
    input.oninput = () => {
      const weights = LEVELS.map((_, index) =>
        index === levelIndex ? +input.value : getMixWeight(index),
      );
      pushView({ shares: weights, set: getOverridesOutsideLevel(levelIndex) }, input);
    };
    return { input, output: createElement("span"), name: formatSpaceName(level) };
  });
  function syncWithView(isEnabled) {
    sliders.forEach(({ input, output }, levelIndex) => {
      Object.assign(input, { value: getMixWeight(levelIndex), disabled: !isEnabled });
      setChildren(output, formatPercent(getMixWeight(levelIndex)));
    });
  }
  const elements = sliders.map(({ name, input, output }) =>
    createElement("label.measure", {}, createElement("span", {}, name), input, output),
  );
  return { elements, syncWithView };
}

/**
 * Create the tab's content for `specimen`.
 * `watchWhileSelected` is `watchView`, unsubscribed when another specimen is selected.
 */
export function createGenerateTab(specimen, watchWhileSelected) {
  let partner;
  function getCodes() {
    const overrides = getCodeOverrides();
    return specimen.codes.map((code, index) => {
      const weight = partner ? getMixWeight(Math.floor(index / CODES_PER_LEVEL)) : 0;
      return (
        overrides.get(index) ?? (weight ? code + weight * (partner.codes[index] - code) : code)
      );
    });
  }
  const { image, errorContainer, updateImage } = createPreview(getCodes);
  const mixSliders = createMixSliders();
  const codeSliders = createCodeSliders(specimen);
  const partnerContainer = createElement("div.partner");
  function updateTab() {
    mixSliders.syncWithView(Boolean(partner));
    codeSliders.setCodes(getCodes());
    updateImage();
  }
  const loadPartner = () =>
    renderAsync(partnerContainer, async (isCurrent) => {
      partner = null;
      updateTab();
      if (!view.partner)
        return createHint("Choose a second specimen, then take any level from it.");
      const loadedPartner = await fetchSpecimen(view.partner);
      if (isCurrent()) partner = loadedPartner;
      updateTab();
      return createFigure(createSpecimenImage(loadedPartner, ""), loadedPartner.file);
    });
  const resetButton = createButton("Reset", () => pushView({ set: [], shares: [] }));
  const mixControls = [
    createElement("h3", {}, "Mix with another"),
    createSpecimenSearch("Find a partner", (id) => pushView({ partner: id })),
    createElement("div.mixer", {}, partnerContainer, createElement("div", {}, mixSliders.elements)),
  ];
  const header = createElement(
    "div.generate-header",
    {},
    createElement("div.preview", {}, image, errorContainer, resetButton),
    createElement("div", {}, createExportControls(specimen, "drawn", getCodes), mixControls),
  );
  watchWhileSelected(["set", "shares"], updateTab);
  watchWhileSelected(["partner"], loadPartner);
  watchWhileSelected(["maps"], codeSliders.loadAttributionMaps);
  return [createElement("h2.visually-hidden", {}, "Generate"), header, codeSliders.element];
}
