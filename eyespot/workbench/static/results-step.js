// Step 6: compare groups, generate stimuli, and download tables and figures.

import { buildApiUrl, buildFileUrl, getJson } from "./api.js";
import {
  createCheckboxField,
  createCheckboxGroup,
  createDownloadLink,
  createFieldRow,
  createFileField,
  createInputField,
  createModelRequiredHint,
  createPhotographPicker,
  createSection,
  createSelectField,
  getBaseName,
} from "./fields.js";
import { createJobPanel, getCurrentResultVersion, getResultVersion } from "./job-panel.js";
import {
  createAsyncReactiveElement,
  createReactiveElement,
  fetchInspection,
  project,
  saveChoices,
} from "./project-state.js";
import { createElement, createHint } from "./shared/dom.js";
import { createZoomableImage } from "./viewer.js";

const LEVEL_OPTIONS = [["z4", "z4, the coarsest"], "z3", "z2", ["z1", "z1, the finest"]];
const STATUS_PREFIXES = { ok: "", warning: "Take care. ", failed: "Failed. " };

const getAllResultVersions = () =>
  ["fit", "landmarks", "measure", "report", "render"].flatMap((jobName) => [
    getResultVersion(jobName),
    getCurrentResultVersion(jobName),
  ]);

/** Create the list of the latest report's checks, with those in `priorityChecks` first. */
export const createVerdictList = (...priorityChecks) =>
  createAsyncReactiveElement("div.stack", getAllResultVersions, async () => {
    const { report: reportDirectory, verdict: checks } = await getJson("results");
    if (!reportDirectory) return [];
    const hasPriority = ({ check }) => priorityChecks.includes(check);
    const items = checks
      .toSorted((a, b) => hasPriority(b) - hasPriority(a))
      .map(({ status, message }) =>
        createElement(`li.${status}`, {}, createElement("b", {}, STATUS_PREFIXES[status]), message),
      );
    const linkProperties = {
      href: buildFileUrl(`${reportDirectory}/index.html`),
      target: "_blank",
    };
    return [
      createElement("ul.verdict", {}, items),
      createElement("p", {}, createElement("a", linkProperties, "Open the whole report")),
    ];
  });

async function loadDownloadLists() {
  const results = await getJson("results");
  const createFileItem = (path) =>
    createElement("li", {}, createDownloadLink(buildFileUrl(path), getBaseName(path)));
  const createFileList = (paths) => createElement("ul.files", {}, paths.map(createFileItem));
  const createCollapsedList = (title, paths) =>
    paths.length > 0 &&
    createElement("details", {}, createElement("summary", {}, title), createFileList(paths));
  const createArchiveItem = (directory) =>
    createElement(
      "li",
      {},
      createDownloadLink(
        buildApiUrl("archive", { folder: directory }),
        `${getBaseName(directory)}.zip`,
      ),
    );
  const archiveDirectories = [results.report, results.has_stimuli && "stimuli"].filter(Boolean);
  const mainList = createFileList(results.tables);
  mainList.append(...archiveDirectories.map(createArchiveItem));
  return [
    mainList,
    createCollapsedList("Figures", results.figures),
    createCollapsedList("The figures' numbers", results.numbers),
  ];
}

function createComparisonSection({ columns, label_columns: labelColumns }) {
  const columnNames = [...new Set([...labelColumns, ...columns])];
  const getCovariateOptions = () => columnNames.filter((name) => name !== project.choices.test);
  const createCovariateField = () =>
    project.choices.test && createCheckboxGroup("Adjust for", "covariates", getCovariateOptions());
  const createTipColumnField = () =>
    project.choices.tree &&
    createSelectField("Column that names its tips", "tip_column", [
      ["", "whichever fits"],
      ...columnNames,
    ]);
  return createSection(
    "Compare groups",
    createFieldRow(
      createSelectField("Compare by", "test", [["", "each label"], ...columnNames], {
        covariates: [],
      }),
    ),
    createReactiveElement("div", () => project.choices.test, createCovariateField),
    createFieldRow(
      createFileField("Tree of the species", "tree"),
      createReactiveElement("div", () => project.choices.tree, createTipColumnField),
    ),
    createFieldRow(
      createCheckboxField("Every other analysis too, which takes a few minutes", "in_full"),
    ),
    createJobPanel("report", () => "Compare"),
    createVerdictList("confound", "groups"),
  );
}

function createStimuliSection({ sizesByFile }, traitNames, regionNames) {
  const createTargetField = () =>
    project.choices.trait
      ? createInputField("To these values or factors", "values")
      : createSelectField("Level", "level", LEVEL_OPTIONS);
  const createContactSheet = () =>
    getCurrentResultVersion("render") &&
    createZoomableImage(
      buildFileUrl("stimuli/sheet.png", getResultVersion("render")),
      "The stimuli",
    );
  const selectPhotograph = (photograph) =>
    photograph !== project.choices.photograph && saveChoices({ photograph });
  return createSection(
    "Stimuli",
    createFieldRow(
      createPhotographPicker([...sizesByFile.keys()], project.choices.photograph, selectPhotograph),
    ),
    createFieldRow(
      createSelectField("Change", "trait", [["", "the codes of one level"], ...traitNames]),
      createReactiveElement("div", () => Boolean(project.choices.trait), createTargetField),
      regionNames.length > 0 &&
        createSelectField("Only within", "region", [["", "the whole body"], ...regionNames]),
      createInputField("Dots per inch, to print at life size", "dpi", { type: "number", min: 1 }),
    ),
    !traitNames.length &&
      createHint("Once traits are measured, one of them can be changed in the photograph itself."),
    createJobPanel("render", () => "Generate stimuli"),
    createReactiveElement("div", () => getCurrentResultVersion("render"), createContactSheet),
  );
}

async function loadStepContent() {
  if (!project.model) return createModelRequiredHint();
  const [inspection, { traits: traitNames }, annotations] = await Promise.all([
    fetchInspection(),
    getJson("results"),
    getJson("drawn"),
  ]);
  const regionNames = [...new Set(annotations.regions.map((region) => region.name))];
  return [
    createComparisonSection(inspection),
    createStimuliSection(inspection, traitNames, regionNames),
    createSection(
      "Downloads",
      createAsyncReactiveElement("div.stack", getAllResultVersions, loadDownloadLists),
      createHint(
        "Outdated results are not listed: run their step again. All of this is in the folder eyespot-study too. To repeat the study, run the lines of commands.txt within the photographs' folder.",
      ),
    ),
  ];
}

/** Create the content of the Results step. */
export const createResultsStep = () =>
  createAsyncReactiveElement(
    "div.stack",
    () => [project.model, getResultVersion("measure")],
    loadStepContent,
  );
