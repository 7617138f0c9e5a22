// A slider and an attribution map for each of the 40 latent codes.

import { fetchJson, memoiseAsync } from "./api.js";
import { CODES_PER_LEVEL, LEVELS, createLevelHeading, overview } from "./collection.js";
import { createElement, createToggleGroup, renderAsync, setChildren } from "./shared/dom.js";
import { formatDecimal, toPngUrl } from "./shared/format.js";
import { splitByLevel } from "./specimen.js";
import { pushView, view } from "./view-state.js";

const ATTRIBUTION_OPTIONS = [
  ["acts", "Where it acts"],
  ["evidence", "Evidence for it"],
];
const ATTRIBUTION_CAPTIONS = {
  acts: "Orange marks where the code changes the image.",
  evidence: "Red parts of the image raise the code, and blue parts lower it.",
};

const fetchCodeDescriptions = memoiseAsync(() => fetchJson("explorer/meanings"), 1);

/** Return the slider overrides in `view.set` as a Map from code index to value. */
export const getCodeOverrides = () =>
  new Map(
    view.set.flatMap((codeIndex, offset) =>
      offset % 2 || offset + 1 === view.set.length ? [] : [[codeIndex, view.set[offset + 1]]],
    ),
  );

const filterOverrides = (predicate) =>
  [...getCodeOverrides()].filter(([codeIndex]) => predicate(codeIndex)).flat();

/** Return `view.set` without the overrides of the level at `levelIndex`. */
export const getOverridesOutsideLevel = (levelIndex) =>
  filterOverrides((codeIndex) => Math.floor(codeIndex / CODES_PER_LEVEL) !== levelIndex);

function createSlider(initialValue, codeIndex) {
  const name = `${LEVELS[Math.floor(codeIndex / CODES_PER_LEVEL)]}_${codeIndex % CODES_PER_LEVEL}`;
  const limit =
    Math.ceil(10 * Math.max(overview.reach[codeIndex], Math.abs(initialValue), 0.1)) / 10;
  const input = createElement("input", {
    type: "range",
    min: -limit,
    max: limit,
    step: (limit / 50).toFixed(3),
    ariaLabel: name,
  });
  const getOtherOverrides = () => filterOverrides((index) => index !== codeIndex);
  input.oninput = () => pushView({ set: [...getOtherOverrides(), codeIndex, +input.value] }, input);
  input.ondblclick = () => pushView({ set: getOtherOverrides() }, input);
  const mapContainer = createElement("div.attribution");
  const valueLabel = createElement("span");
  const summaryLabel = createElement("div.meaning");
  const caption = createElement(
    "div.code-caption",
    {},
    createElement("span", {}, name),
    valueLabel,
  );
  const element = createElement("div.code", {}, mapContainer, input, caption, summaryLabel);
  if (overview.dead[codeIndex]) {
    element.classList.add("dead");
    element.title = "This code barely changes the image.";
  }
  return { name, element, mapContainer, input, valueLabel, summaryLabel };
}

/** Label `sliders`, and show the focused or hovered one's full description in `container`. */
const renderDescriptions = (sliders, container) =>
  renderAsync(
    container,
    async () => {
      const { changes: summaries, sentences } = await fetchCodeDescriptions();
      sliders.forEach(({ element, input, summaryLabel }, codeIndex) => {
        setChildren(summaryLabel, summaries[codeIndex]);
        element.title = input.ariaDescription = sentences[codeIndex];
        input.onfocus = element.onpointerenter = () => setChildren(container, sentences[codeIndex]);
      });
      return "Point at a code to read what it means.";
    },
    "Describing the codes…",
  );

/**
 * Create the sliders for `specimen.codes`.
 * @returns {{element: HTMLElement, setCodes: Function, loadAttributionMaps: Function}}
 */
export function createCodeSliders(specimen) {
  const sliders = specimen.codes.map(createSlider);
  const slidersByLevel = splitByLevel(sliders);
  const kindToggles = createToggleGroup("Attribution", ATTRIBUTION_OPTIONS, (kind) =>
    pushView({ maps: kind }),
  );
  const mapCaption = createElement("div.hint");
  const rows = LEVELS.map((level, levelIndex) => {
    const elements = slidersByLevel[levelIndex].map(({ element }) => element);
    return [createLevelHeading(level), createElement("div.codes", {}, elements)];
  });

  function setCodes(codes) {
    const overrides = getCodeOverrides();
    sliders.forEach(({ element, input, valueLabel }, codeIndex) => {
      input.value = codes[codeIndex];
      element.classList.toggle("overridden", overrides.has(codeIndex));
      setChildren(valueLabel, formatDecimal(codes[codeIndex]));
    });
  }

  const loadAttributionMaps = () =>
    renderAsync(
      mapCaption,
      async (isCurrent) => {
        const kind = overview.has_evidence && view.maps === "evidence" ? "evidence" : "acts";
        kindToggles.setValue(kind);
        for (const { mapContainer } of sliders) setChildren(mapContainer);
        for (const levelIndex of LEVELS.keys()) {
          const body = { codes: specimen.codes, level: levelIndex, kind };
          const { images } = await fetchJson("explorer/attribution", body);
          if (!isCurrent() || !mapCaption.isConnected) return;
          slidersByLevel[levelIndex].forEach(({ mapContainer, name }, index) =>
            setChildren(
              mapContainer,
              createElement("img", { src: toPngUrl(images[index]), alt: `Map of ${name}` }),
            ),
          );
        }
        return `${ATTRIBUTION_CAPTIONS[kind]} Double-click a slider to reset it.`;
      },
      "Computing the attribution maps…",
    );

  const heading = createElement(
    "div.row",
    {},
    createElement("h3", {}, "Codes"),
    overview.has_evidence && kindToggles.element,
    mapCaption,
  );
  const description = createElement("div.hint.sentence");
  renderDescriptions(sliders, description);
  const element = createElement(
    "div.sliders",
    {},
    heading,
    description,
    createElement("div.levels", {}, rows),
  );
  return { element, setCodes, loadAttributionMaps };
}
