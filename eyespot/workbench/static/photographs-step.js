// Step 1: choose the photographs and the label table, and show skipped files and confounds.

import { buildApiUrl, getJson } from "./api.js";
import {
  createCheckboxGroup,
  createFieldRow,
  createFileField,
  createInputField,
  createSection,
  createSelectField,
  createWarning,
  getBaseName,
} from "./fields.js";
import { createCommandLine } from "./job-panel.js";
import {
  createAsyncReactiveElement,
  createReactiveElement,
  fetchInspection,
  getInspectionInputs,
  project,
  rescanPhotographs,
  saveChoices,
} from "./project-state.js";
import { createButton, createElement, createHint, renderAsync } from "./shared/dom.js";
import { formatCount } from "./shared/format.js";
import { openPhotographDialog } from "./viewer.js";

const ROWS_PER_PAGE = 20;
const PHOTOGRAPHS_PER_PAGE = 24;
const MAX_LISTED_SKIPPED_FILES = 200;
const MAX_LISTED_LABELS = 40;
const EMPTY_COLUMN_CHOICES = {
  label_columns: [],
  group_column: "",
  id_column: "",
  batch_column: "",
  test: "",
  covariates: [],
};

function createTable(label, columnNames, rows) {
  const createRow = (cellTag, values) =>
    createElement(
      "tr",
      {},
      values.map((value) => createElement(cellTag, {}, String(value ?? ""))),
    );
  const bodyRows = rows.map((row) => createRow("td", row));
  const table = createElement(
    "table",
    {},
    createElement("thead", {}, createRow("th", columnNames)),
    createElement("tbody", {}, bodyRows),
  );
  return createElement(
    "div.scroll-container",
    { tabIndex: 0, role: "group", ariaLabel: label },
    table,
  );
}

/** `loadPage(startIndex)` returns the content of one page, or a promise of it. */
function createPaginator(pluralNoun, totalCount, pageSize, loadPage) {
  const container = createElement("div");
  const rangeLabel = createElement("span.hint");
  let startIndex = 0;
  function movePage(offset) {
    startIndex += offset;
    rangeLabel.textContent = `${startIndex + 1} to ${Math.min(startIndex + pageSize, totalCount)} of ${totalCount}`;
    previousButton.disabled = startIndex === 0;
    nextButton.disabled = startIndex + pageSize >= totalCount;
    renderAsync(container, () => loadPage(startIndex));
  }
  const previousButton = createButton("Previous", () => movePage(-pageSize), {
    ariaLabel: `Previous ${pluralNoun}`,
  });
  const nextButton = createButton("Next", () => movePage(pageSize), {
    ariaLabel: `Next ${pluralNoun}`,
  });
  movePage(0);
  return [container, createElement("div.row", {}, previousButton, nextButton, rangeLabel)];
}

function createPhotographGrid(sizesByFile) {
  const files = [...sizesByFile.keys()];
  const createCard = (file) =>
    createElement(
      "button.card",
      { onclick: () => openPhotographDialog(file, sizesByFile.get(file)), title: file },
      createElement("img", { src: buildApiUrl("photograph", { file, side: 256 }), alt: "" }),
      createElement("span", {}, getBaseName(file)),
    );
  const createPage = (startIndex) =>
    createElement(
      "div.cards",
      {},
      files.slice(startIndex, startIndex + PHOTOGRAPHS_PER_PAGE).map(createCard),
    );
  return createPaginator("photographs", files.length, PHOTOGRAPHS_PER_PAGE, createPage);
}

function createTableSection({ columns, label_columns: labelColumns, images: imageCount }) {
  const loadPage = async (startIndex) =>
    createTable("The table", ["file", ...columns], await getJson("rows", { start: startIndex }));
  return createSection(
    "The table, as it was read",
    createCheckboxGroup(
      "Labels to learn",
      "label_columns",
      columns,
      labelColumns,
      "Tick another label first. To learn none, choose no table.",
    ),
    createFieldRow(
      createSelectField("Specimen, if each has several photographs", "group_column", [
        ["", "automatic"],
        ...columns,
      ]),
      createSelectField("Batch to adjust for", "batch_column", [["", "none"], ...columns]),
    ),
    createPaginator("rows", imageCount, ROWS_PER_PAGE, loadPage),
  );
}

async function loadInspectionResults() {
  const inspection = await fetchInspection();
  const { images: imageCount, unlabelled: unlabelledCount, skipped: skippedFiles } = inspection;
  const labelTexts = Object.entries(inspection.labels).map(
    ([label, count]) => `${label} (${count})`,
  );
  const labelSummary =
    labelTexts.slice(0, MAX_LISTED_LABELS).join(", ") +
    (labelTexts.length > MAX_LISTED_LABELS ? "…" : ".");
  const skippedRows = skippedFiles
    .slice(0, MAX_LISTED_SKIPPED_FILES)
    .map(({ file, reason }) => [file, reason]);
  const warningItems = inspection.notes.map((warning) => createElement("li", {}, warning));
  return [
    createSection(
      `${formatCount(imageCount, "photograph")}, ${unlabelledCount} unlabelled; ${skippedFiles.length} skipped`,
      inspection.confounds.map(createWarning),
      skippedRows.length > 0 && createTable("Skipped files", ["skipped", "why"], skippedRows),
      skippedFiles.length > MAX_LISTED_SKIPPED_FILES &&
        createHint("The command below lists the rest."),
      labelTexts.length > 0 && createElement("p", {}, `Labels: ${labelSummary}`),
      createElement("ul.hint", {}, warningItems),
      createCommandLine("inspect"),
    ),
    project.choices.table && createTableSection(inspection),
    createSection("Photographs", createPhotographGrid(inspection.sizesByFile)),
  ];
}

const createDirectoryField = () =>
  createSelectField("Photographs are in", "images", [
    ["", "the whole folder"],
    ...project.subfolders,
  ]);

const createIdColumnField = () => createInputField("Id column, if rows are specimens", "id_column");

/** Create the content of the Photographs step. */
export const createPhotographsStep = () => [
  createSection(
    project.folder,
    createFieldRow(
      project.subfolders.length > 0 &&
        createReactiveElement("div", () => project.choices.images, createDirectoryField),
      createFileField("Table of labels", "table", EMPTY_COLUMN_CHOICES),
      createReactiveElement("div", () => project.choices.id_column, createIdColumnField),
      createButton("Rescan", () => rescanPhotographs()),
      createButton("Reset the columns", () => saveChoices(EMPTY_COLUMN_CHOICES)),
    ),
    createHint("A table can be dropped on this page too. Without one, subfolders are the labels."),
  ),
  createAsyncReactiveElement("div.stack", getInspectionInputs, loadInspectionResults),
];
