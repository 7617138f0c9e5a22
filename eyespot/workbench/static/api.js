// HTTP client for the workbench's routes. URLs are relative because the token is a path prefix.

import { createAlert, createButton, getElement, setChildren } from "./shared/dom.js";

/** Return the URL of the API route `path` with the parameters `query`. */
export const buildApiUrl = (path, query) => `api/${path}?${new URLSearchParams(query)}`;

/** Return the URL of `path` in the study directory. A new `version` bypasses the browser's cache. */
export const buildFileUrl = (path, version = "") =>
  `files/${path.split("/").map(encodeURIComponent).join("/")}?${encodeURIComponent(version)}`;

async function fetchJson(url, options) {
  const response = await fetch(url, options).catch(() => {
    const message = "Cannot connect to Eyespot. Run `eyespot open` again, and use its new URL.";
    throw Object.assign(new Error(message), { isRetryable: true });
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

/** GET the API route `path` and return its JSON. Rejects with the server's error message. */
export const getJson = (path, query = {}) => fetchJson(buildApiUrl(path, query));

/** POST `body` to the API route `path` and return its JSON. Rejects as `getJson` does. */
export const postJson = (path, body = {}) =>
  fetchJson(`api/${path}`, {
    method: "POST",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json" },
  });

/** Upload `file` as a "table" or a "tree", according to `kind`, and return the project state. */
export const uploadFile = (kind, file) =>
  fetchJson(buildApiUrl(`given/${kind}`, { name: file.name }), { method: "POST", body: file });

/** Show `error.message` in the page header until the user dismisses it. */
export function showError(error) {
  const notice = getElement("notice");
  const dismissButton = createButton("Dismiss", () => setChildren(notice));
  setChildren(notice, createAlert(error.message, dismissButton));
}
