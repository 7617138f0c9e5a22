// Start, monitor and stop a job, and show its command line and log.

import { postJson } from "./api.js";
import { createWarning, ignoreDoubleClick } from "./fields.js";
import {
  createReactiveElement,
  getBlockingJobName,
  isJobActive,
  project,
  updateProject,
  watchProject,
} from "./project-state.js";
import { createAlert, createButton, createElement, createHint } from "./shared/dom.js";

const MAX_WARNING_COUNT = 5;

const formatDuration = (seconds) =>
  seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;

/** Start the job `jobName`. Resolves as `updateProject` does. */
export const startJob = (jobName) => updateProject(() => postJson(`start/${jobName}`));

const stopJob = () => updateProject(() => postJson("stop"));

/** Create an element that shows the command line of `jobName`, with a Copy button. */
export function createCommandLine(jobName) {
  const getCommand = () => project.jobs[jobName].command;
  return createReactiveElement("div.command", getCommand, () => [
    createElement("code", {}, getCommand()),
    createButton("Copy", () => navigator.clipboard.writeText(getCommand()), {
      ariaLabel: `Copy the command to ${jobName}`,
    }),
  ]);
}

function createJobStatus(job) {
  if (job.state === "failed") {
    const errorIndex = job.lines.findLastIndex((line) => line.startsWith("Error: "));
    const message = job.lines.slice(errorIndex).join(" ").replace("Error: ", "");
    return createAlert(message || "The process was killed.");
  }
  if (job.state === "stopped") return createHint("Stopped.");
  if (job.state !== "done") return [];
  if (job.is_outdated)
    return createWarning("The inputs have changed since this ran. Run it again.");
  return createElement("p.done", {}, "Done.");
}

function createProgressBar({ state, step }) {
  if (state === "stopping") return createElement("p.waiting", {}, "Stopping…");
  if (!step) return createElement("p.waiting", {}, "Working…");
  const text = `${step.task}: ${step.done} of ${step.total}, ${formatDuration(step.seconds_left)} left`;
  return [
    createElement("progress", { max: step.total, value: step.done, ariaLabel: step.task }),
    createHint(text),
  ];
}

/**
 * Create the start/stop button, progress bar, warnings, command line and log of a job.
 * @param {string} jobName A key of `project.jobs`.
 * @param {Function} getStartLabel Returns the start button's text for a job state.
 * @param {Function} canStart Returns whether the job's inputs are ready.
 */
export function createJobPanel(jobName, getStartLabel, canStart = () => true) {
  const getJob = () => project.jobs[jobName];
  const getLogLines = () => getJob().lines;
  const toggleJob = () => (isJobActive(getJob()) ? stopJob() : startJob(jobName));
  const toggleButton = createButton("", ignoreDoubleClick(toggleJob));
  watchProject(
    toggleButton,
    () => [getJob().state, getBlockingJobName(), canStart()],
    () => {
      const isActive = isJobActive(getJob());
      toggleButton.textContent = isActive ? "Stop" : getStartLabel(getJob().state);
      toggleButton.className = isActive ? "" : "primary";
      toggleButton.disabled = !isActive && (Boolean(getBlockingJobName()) || !canStart());
    },
  );
  const progressBar = createReactiveElement(
    "div.row",
    getJob,
    () => isJobActive(getJob()) && createProgressBar(getJob()),
  );
  const status = createReactiveElement(
    "div",
    () => [getJob().state, getJob().is_outdated],
    () => createJobStatus(getJob()),
  );
  status.role = "status";
  // The verdict list already shows the warnings of the fit and report jobs.
  const warningPattern = ["fit", "report"].includes(jobName) ? /^Skipped/ : /^(Warning|Skipped)/;
  const warningList = createReactiveElement("div.stack", getLogLines, () =>
    getLogLines()
      .filter((line) => warningPattern.test(line))
      .slice(0, MAX_WARNING_COUNT)
      .map(createWarning),
  );
  const logText = createReactiveElement("pre", getLogLines, () => getLogLines().join("\n"));
  const log = createElement("details", {}, createElement("summary", {}, "Log"), logText);
  watchProject(
    log,
    () => getLogLines().length,
    () => (log.hidden = !getLogLines().length),
  );
  const controls = createElement("div.row", {}, toggleButton, progressBar, status);
  return createElement("div.stack", {}, controls, warningList, createCommandLine(jobName), log);
}

/** Return a value that changes each time `jobName` finishes, or false while it is active. */
export const getResultVersion = (jobName) =>
  !isJobActive(project.jobs[jobName]) && project.jobs[jobName].ran;

/** Like `getResultVersion`, but false unless the last run succeeded and is up to date. */
export function getCurrentResultVersion(jobName) {
  const job = project.jobs[jobName];
  return job.state === "done" && !job.is_outdated && job.ran;
}
