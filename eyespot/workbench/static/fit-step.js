// Step 3: configure and run the fit, and show its time estimate and results.

import { buildFileUrl } from "./api.js";
import {
  createCheckboxField,
  createFieldRow,
  createInputField,
  createSection,
  createSelectField,
} from "./fields.js";
import { createJobPanel, getResultVersion, startJob } from "./job-panel.js";
import {
  createReactiveElement,
  getBlockingJobName,
  isJobActive,
  project,
  watchProject,
} from "./project-state.js";
import { createVerdictList } from "./results-step.js";
import { createAlert, createElement, createHint } from "./shared/dom.js";
import { createZoomableImage } from "./viewer.js";

const PRESET_OPTIONS = [
  ["quick", "quick"],
  ["standard", "standard, for a paper"],
];
const START_LABELS_BY_STATE = {
  new: "Start the fit",
  stopped: "Resume",
  failed: "Try again",
  done: "Fit again",
};
// Matches the lines of the dry run's log that state the duration.
const ESTIMATE_LINE_PATTERN = /^(Would fit|If they have no)/;

/** The estimate job starts automatically when it is missing or outdated and no job is running. */
function createTimeEstimate() {
  const getJob = () => project.jobs.estimate;
  const shouldStart = () =>
    !getBlockingJobName() &&
    !isJobActive(getJob()) &&
    (["new", "stopped"].includes(getJob().state) || getJob().is_outdated);
  const element = createReactiveElement("div", getJob, () => {
    const job = getJob();
    if (isJobActive(job) || shouldStart())
      return createElement("p.waiting", {}, "Estimating its time…");
    if (job.state === "failed") return createAlert(job.lines.at(-1) ?? "There is no estimate.");
    const estimateLines = job.lines.filter((line) => ESTIMATE_LINE_PATTERN.test(line));
    return createElement("p", {}, estimateLines.join(" "));
  });
  return watchProject(element, shouldStart, () => shouldStart() && startJob("estimate"));
}

function createFitResults() {
  if (!project.model) return [];
  const createResultImage = (path, alt) =>
    createZoomableImage(buildFileUrl(path, getResultVersion("fit")), alt);
  return [
    createSection("Verdict", createVerdictList()),
    project.atlas
      ? createSection(
          "The atlas",
          createHint("The mean specimen, to which every photograph is registered."),
          createResultImage(project.atlas, "The atlas"),
        )
      : createSection(
          "No atlas",
          createHint("The log above gives the reason. Regions and landmarks need an atlas."),
        ),
    project.cutouts &&
      createSection(
        "Masks from the fit",
        createResultImage(project.cutouts, "Masks, least certain first"),
      ),
  ];
}

/** Create the content of the Fit step. */
export const createFitStep = () => [
  createSection(
    "How were the photographs taken?",
    createFieldRow(
      createCheckboxField("Each has a ColorChecker", "has_chart"),
      createCheckboxField("Each has several objects", "has_objects"),
      createCheckboxField("Use the masks that I corrected", "use_masks"),
    ),
    createFieldRow(
      createInputField("Scale: pixels per mm, a column, or ruler:1mm", "scale"),
      createSelectField("Training", "preset", PRESET_OPTIONS),
    ),
  ),
  createSection(
    "Fit",
    createTimeEstimate(),
    createJobPanel("fit", (state) => START_LABELS_BY_STATE[state]),
    createHint(
      "You may close this page meanwhile. A fit that is stopped resumes from where it was.",
    ),
  ),
  createReactiveElement(
    "div.stack",
    () => [getResultVersion("fit"), project.model],
    createFitResults,
  ),
];
