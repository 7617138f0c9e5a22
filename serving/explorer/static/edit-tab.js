// The Edit tab: change a specimen's labels, generate the result and search the collection for it.

import { fetchJson } from "./api.js";
import { model } from "./collection.js";
import { createExportControls } from "./export-controls.js";
import { loadSearchResults } from "./search-results.js";
import {
  createButton,
  createElement,
  createFigure,
  createHint,
  renderAsync,
} from "./shared/dom.js";
import { toPngUrl } from "./shared/format.js";
import { createSpecimenImage, getSpecimenLabels, splitByLevel } from "./specimen.js";
import { createTextForm } from "./text-search.js";
import { pushView, view } from "./view-state.js";

const HIT_COUNT = 12;
const excludeValues = (values, excluded) => values.filter((value) => !excluded.includes(value));

/**
 * Deselect `label` if it is selected. Otherwise exclude it if it is in `specimenLabels`, or else
 * require it, replacing any other required label of an exclusive `column`.
 */
function toggleLabel(label, column, specimenLabels) {
  if (view.with.includes(label) || view.without.includes(label))
    return pushView({
      with: excludeValues(view.with, [label]),
      without: excludeValues(view.without, [label]),
    });
  if (specimenLabels.includes(label)) return pushView({ without: [...view.without, label] });
  pushView({ with: [...excludeValues(view.with, column.exclusive ? column.labels : []), label] });
}

function createLabelChips(specimen) {
  const chipsByLabel = new Map();
  const rows = model.label_columns.map((column) => {
    const specimenLabels = getSpecimenLabels(specimen, column);
    for (const label of column.labels) {
      const properties = specimenLabels.includes(label)
        ? { className: "chip current", title: "The specimen has this label. Press to exclude it." }
        : { className: "chip", title: "Press to require this label." };
      const onClick = () => toggleLabel(label, column, specimenLabels);
      chipsByLabel.set(label, createButton(label, onClick, properties));
    }
    const orderedLabels = [...specimenLabels, ...excludeValues(column.labels, specimenLabels)];
    const chips = orderedLabels.map((label) => chipsByLabel.get(label));
    return [
      createElement("strong", {}, column.name),
      createElement("div.chips", { role: "group", ariaLabel: column.name }, chips),
    ];
  });
  function syncWithView() {
    for (const [label, chip] of chipsByLabel) {
      chip.ariaPressed = view.with.includes(label) || view.without.includes(label);
      chip.classList.toggle("excluded", view.without.includes(label));
    }
  }
  return { element: createElement("div.labels", {}, rows), syncWithView };
}

/** Return the [oldLabel, newLabel] pairs implied by `view.with` and `view.without`. */
function getLabelSwaps(specimen) {
  return model.label_columns.flatMap((column) => {
    const [required, excluded] = [view.with, view.without].map((labels) =>
      labels.filter((label) => column.labels.includes(label)),
    );
    if (!column.exclusive)
      return required.slice(0, excluded.length).map((label, index) => [excluded[index], label]);
    const [currentLabel] = getSpecimenLabels(specimen, column);
    const candidates = required.length ? required : excludeValues(column.labels, excluded);
    return currentLabel && candidates.length === 1 && candidates[0] !== currentLabel
      ? [[currentLabel, candidates[0]]]
      : [];
  });
}

async function loadGeneratedEdit(specimen, swaps) {
  if (!swaps.length) return createHint("To generate an edit, replace one label with another.");
  let result = { codes: [splitByLevel(specimen.codes)] };
  for (const swap of swaps) result = await fetchJson("edit", { codes: result.codes[0], swap });
  const caption = swaps.map((swap) => swap.join(" → ")).join(", ");
  const searchOnlyLabels = excludeValues([...view.with, ...view.without], swaps.flat());
  const image = createElement("img.generated", {
    src: toPngUrl(result.images[0]),
    alt: "Generated edit",
  });
  return [
    createFigure(image, caption),
    searchOnlyLabels.length > 0 &&
      createHint(`Only the search uses ${searchOnlyLabels.join(", ")}.`),
    createExportControls(specimen, "edited", () => result.codes[0].flat()),
  ];
}

async function loadEditHits(specimen, swaps) {
  const { gained: requiredText, lost: excludedText } = model.reads_words ? view : {};
  const [swap, ...otherSwaps] =
    requiredText && excludedText ? [[excludedText, requiredText], ...swaps] : swaps;
  const requiredTerms = new Set([
    ...view.with,
    ...otherSwaps.map(([, label]) => label),
    requiredText,
  ]);
  const query = {
    ...specimen.query,
    k: HIT_COUNT,
    space: model.spaces.at(-1),
    swap,
    with: [...requiredTerms].filter(Boolean),
    without: [...view.without, excludedText].filter(Boolean),
  };
  let newWarnings;
  const onWarnings = (warnings) => (newWarnings = excludeValues(warnings, specimen.warnings));
  const hits = await loadSearchResults(query, onWarnings);
  return [newWarnings.map((warning) => createHint(warning)), hits];
}

/**
 * Create the tab's content for `specimen`.
 * `watchWhileSelected` is `watchView`, unsubscribed when another specimen is selected.
 */
export function createEditTab(specimen, watchWhileSelected) {
  const labelChips = createLabelChips(specimen);
  const editContainer = createElement("div");
  const hitContainer = createElement("div.hits");
  const textForm = createTextForm({ gained: "With (free text)", lost: "Instead of" });
  function updateTab() {
    const swaps = getLabelSwaps(specimen);
    labelChips.syncWithView();
    textForm.syncWithView();
    if (specimen.codes) renderAsync(editContainer, () => loadGeneratedEdit(specimen, swaps));
    renderAsync(hitContainer, () => loadEditHits(specimen, swaps));
  }
  const original = [
    createElement("h3", {}, model.recolouring_notice ? "Recoloured" : "Original"),
    createFigure(createSpecimenImage(specimen, ""), specimen.file),
  ];
  const generated = specimen.codes && [
    createElement("h3", {}, "Generated by the model"),
    editContainer,
  ];
  const resultColumns = [
    createElement("div", {}, original, generated),
    createElement("div", {}, createElement("h3", {}, "Found in the collection"), hitContainer),
  ];
  const heading = [
    createElement("h2", {}, "Like this one, but…"),
    model.label_columns.length > 0 &&
      createHint(
        "A dot marks the specimen's labels. Press one to exclude it, or another to require it.",
      ),
  ];
  watchWhileSelected(["with", "without", "gained", "lost"], updateTab);
  const controls = [labelChips.element, model.reads_words && textForm.element];
  return [heading, controls, createElement("div.results", {}, resultColumns)];
}
