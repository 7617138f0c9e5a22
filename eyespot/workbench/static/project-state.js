// The page's copy of the server's project state, and elements that re-render when it changes.

import { getJson, postJson, showError } from "./api.js";
import { createElement, renderAsync, setChildren } from "./shared/dom.js";
import { sleep } from "./shared/timers.js";

const ACTIVE_POLL_SECONDS = 0.5;
const IDLE_POLL_SECONDS = 3;
const INSPECTION_POLL_SECONDS = 0.3;

/** The latest response of /api/study. Modify it only through `updateProject`. */
export const project = {};
const subscribers = new Set();
let requestQueue = Promise.resolve();
let rescanCount = 0;
let inspectionCache = {};

/** Return whether the process of `job`, a value of `project.jobs`, is alive. */
export const isJobActive = (job) => ["running", "stopping"].includes(job.state);

/** Return the name of the active job that blocks others, if any. The estimate job never blocks. */
export const getBlockingJobName = () =>
  Object.keys(project.jobs).find((name) => name !== "estimate" && isJobActive(project.jobs[name]));

/**
 * Call `sendRequest`, merge its result into `project` and notify the subscribers.
 * Calls run sequentially so that a stale response cannot overwrite a newer one.
 * @returns {Promise<true|undefined>} True on success. An error is shown in the page header.
 */
export function updateProject(sendRequest) {
  const update = requestQueue.then(sendRequest).then((projectState) => {
    Object.assign(project, projectState);
    for (const subscriber of subscribers) subscriber();
  });
  requestQueue = update.catch(() => {});
  return update.then(() => true, showError);
}

/** Merge `changes` into `project.choices` on the server. Resolves as `updateProject` does. */
export const saveChoices = (changes) => updateProject(() => postJson("choices", changes));

/** Refresh `project` indefinitely, more often while a job is active. */
export async function pollProject() {
  while (true) {
    const isUpdated = await updateProject(() => getJson("study"));
    const hasActiveJob = isUpdated && Object.values(project.jobs).some(isJobActive);
    await sleep(hasActiveJob ? ACTIVE_POLL_SECONDS : IDLE_POLL_SECONDS);
  }
}

/**
 * Call `onChange` now, and after each project update that changes the JSON of
 * `getDependencies()`, until `element` is removed from the document. Return `element`.
 */
export function watchProject(element, getDependencies, onChange) {
  let previousJson = JSON.stringify(getDependencies());
  let wasConnected = false;
  function checkDependencies() {
    if (wasConnected && !element.isConnected) return subscribers.delete(checkDependencies);
    wasConnected = element.isConnected;
    const currentJson = JSON.stringify(getDependencies());
    if (currentJson === previousJson) return;
    previousJson = currentJson;
    onChange();
  }
  subscribers.add(checkDependencies);
  onChange();
  return element;
}

/** Create an element whose children are `createContent()`, rebuilt as in `watchProject`. */
export function createReactiveElement(selector, getDependencies, createContent) {
  const element = createElement(selector);
  return watchProject(element, getDependencies, () => setChildren(element, createContent()));
}

/** Like `createReactiveElement`, for an asynchronous `loadContent`. */
export function createAsyncReactiveElement(selector, getDependencies, loadContent) {
  const element = createElement(selector);
  return watchProject(element, getDependencies, () => renderAsync(element, loadContent));
}

/** Return the values that the result of `fetchInspection` depends on. */
export function getInspectionInputs() {
  const { images, table, label_columns, group_column, id_column, batch_column } = project.choices;
  return [images, table, label_columns, group_column, id_column, batch_column, rescanCount];
}

/** Call `sendRequest` as in `updateProject`, and invalidate the cached inspection on success. */
export function rescanPhotographs(sendRequest = () => postJson("survey")) {
  return updateProject(async () => {
    const projectState = await sendRequest();
    rescanCount++;
    return projectState;
  });
}

async function pollInspection() {
  while (true) {
    const inspection = await getJson("survey");
    if (inspection.sizes) {
      const sizesByFile = new Map(inspection.sizes.map(([file, ...size]) => [file, size]));
      return { ...inspection, sizesByFile };
    }
    const text = `Reading the photographs: ${inspection.done} of ${inspection.total}`;
    for (const indicator of document.querySelectorAll("main .waiting"))
      indicator.textContent = text;
    await sleep(INSPECTION_POLL_SECONDS);
  }
}

/**
 * Wait for the server to inspect the photographs, and return the cached response of /api/survey.
 * Its added `sizesByFile` maps each file name to [width, height].
 */
export function fetchInspection() {
  const key = JSON.stringify(getInspectionInputs());
  if (inspectionCache.key !== key) inspectionCache = { key, promise: pollInspection() };
  inspectionCache.promise.catch(() => (inspectionCache = {}));
  return inspectionCache.promise;
}
