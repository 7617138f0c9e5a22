// The map's legend. Each class in it toggles a filter.

import { fetchColumn, getAllRows, overview } from "./collection.js";
import { COLOUR_MAP, DEFAULT_COLOUR, MISSING_COLOUR, toCssColour } from "./palette.js";
import { createButton, createElement } from "./shared/dom.js";
import { pushView, view } from "./view-state.js";

/**
 * Return the rows that pass the filters in `view.only`: OR within a column, AND across columns.
 * @throws {Error} If a filter names an unknown column or class.
 */
export async function getFilteredRows() {
  const classIndicesByColumn = new Map();
  for (const filter of view.only) {
    // A column name can contain "=", so use the longest one that matches.
    const [columnName] = overview.colourings
      .filter((name) => filter.startsWith(`${name}=`))
      .sort((a, b) => b.length - a.length);
    const column = columnName && (await fetchColumn(columnName));
    const classIndex = column ? column.classes.indexOf(filter.slice(columnName.length + 1)) : -1;
    if (classIndex < 0) throw new Error(`This collection has no ${filter}. Remove that filter.`);
    classIndicesByColumn.set(
      column.values,
      (classIndicesByColumn.get(column.values) ?? new Set()).add(classIndex),
    );
  }
  let rows = getAllRows();
  for (const [values, classIndices] of classIndicesByColumn)
    rows = rows.filter((row) => classIndices.has(values[row]));
  return rows;
}

function createSwatch(background, selector = "i.swatch") {
  const element = createElement(selector);
  element.style.background = background;
  return element;
}

function toggleFilter(filter) {
  const otherFilters = view.only.filter((activeFilter) => activeFilter !== filter);
  pushView({ only: view.only.includes(filter) ? otherFilters : [...otherFilters, filter] });
}

const createFilterChip = (filter, ...content) =>
  createButton(content, () => toggleFilter(filter), {
    className: "chip",
    value: filter,
    ariaPressed: view.only.includes(filter),
  });

const createCountLabel = (count) => createElement("small", {}, count.toLocaleString("en"));

function createColourBar({ min, max }) {
  const formatLimit = (value) => `${+value.toPrecision(3)}`;
  const stops = [0, 64, 128, 192, 255].map((index) => toCssColour(COLOUR_MAP[index]));
  const bar = createSwatch(`linear-gradient(to right, ${stops})`, "i.ramp");
  return createElement("span.legend-entry", {}, formatLimit(min), bar, formatLimit(max));
}

/**
 * Create the legend of `column`, which may be undefined, from its `computeColourScale` result.
 * Active filters on other columns are included so that they can be removed.
 */
export function createLegend(column, colourScale) {
  const classFilters = column?.classes.map((className) => `${column.name}=${className}`) ?? [];
  const otherFilterChips = view.only
    .filter((filter) => !classFilters.includes(filter))
    .map((filter) => createFilterChip(filter, filter, " ×"));
  if (!column) return otherFilterChips;
  const { classColours, classCounts, missingCount } = colourScale;
  const createClassChip = (index) =>
    createFilterChip(
      classFilters[index],
      createSwatch(toCssColour(classColours[index])),
      column.classes[index],
      createCountLabel(classCounts[index]),
    );
  const hasDefaultColour = (index) => classColours[index] === DEFAULT_COLOUR;
  const entries = classColours
    ? [...classFilters.keys()]
        .filter((index) => classCounts[index])
        .sort((a, b) => hasDefaultColour(a) - hasDefaultColour(b))
        .map(createClassChip)
    : createColourBar(colourScale);
  const missingEntry =
    missingCount > 0 &&
    createElement(
      "span.legend-entry",
      {},
      createSwatch(toCssColour(MISSING_COLOUR)),
      "unknown",
      createCountLabel(missingCount),
    );
  return [otherFilterChips, entries, missingEntry];
}
