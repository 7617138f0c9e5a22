// HTTP client for the /v1 routes, with polling, retries and bearer authentication.

import { createElement } from "./shared/dom.js";
import { sleep } from "./shared/timers.js";
import { getToken, promptForToken } from "./token.js";

const MAX_UNAVAILABLE_RESPONSES = 5;
const POLL_INTERVAL_SECONDS = 0.2;
let modelVersion;

/** Return `response` if it is from the model that answered first. Codes are model-specific. */
function checkModelVersion(response) {
  const responseVersion = response.headers.get("Eyespot-Model");
  if ((modelVersion ??= responseVersion) === responseVersion) return response;
  const message = "The server has a new model. Reload the page.";
  throw Object.assign(new Error(message), { requiresReload: true });
}

/** Return `fetch` options: GET without `body`, multipart if it has a File, and JSON otherwise. */
function buildRequestOptions(body) {
  if (!body) return { headers: {} };
  if (!Object.values(body).some((value) => value instanceof File)) {
    const headers = { "Content-Type": "application/json" };
    return { method: "POST", body: JSON.stringify(body), headers };
  }
  const formData = new FormData();
  for (const [name, values] of Object.entries(body))
    for (const value of [values ?? []].flat()) formData.append(name, value);
  return { method: "POST", body: formData, headers: {} };
}

/** Return the 200 response. Poll on 202, prompt for a token on 401 and retry on 503. */
async function sendRequest(path, body) {
  let unavailableCount = 0;
  while (true) {
    const token = getToken();
    const options = buildRequestOptions(body);
    if (token) options.headers.Authorization = `Bearer ${token}`;
    const response = await fetch(`v1/${path}`, options).catch(() => {
      const message = "Cannot connect to the server. Check that it is still running.";
      throw Object.assign(new Error(message), { isRetryable: true });
    });
    const { status } = response;
    if (status === 200) return checkModelVersion(response);
    const { error } = await response.json().catch(() => ({}));
    if (status === 202) await sleep(POLL_INTERVAL_SECONDS);
    else if (status === 401) await promptForToken(token);
    else if (status === 503 && ++unavailableCount < MAX_UNAVAILABLE_RESPONSES)
      await sleep(+response.headers.get("Retry-After") || 1);
    else
      throw Object.assign(new Error(error ?? `The server returned HTTP status ${status}.`), {
        status,
        requiresReload: status === 409,
        isRetryable: status >= 500 || status === 408,
      });
  }
}

/**
 * Request `/v1/{path}` and return the parsed JSON. The method is POST if `body` is given.
 * @throws {Error} With the properties `status`, `requiresReload` and `isRetryable` where they apply.
 */
export const fetchJson = async (path, body) => (await sendRequest(path, body)).json();

/** POST `body` to `/v1/{path}` and download the response as `fileName`. */
export async function downloadResponse(path, body, fileName) {
  const href = URL.createObjectURL(await (await sendRequest(path, body)).blob());
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Wrap `loadValue(key)` in an LRU cache of `maxSize` promises. Rejected promises are evicted. */
export function memoiseAsync(loadValue, maxSize) {
  const cache = new Map();
  return (key) => {
    const promise = cache.get(key) ?? loadValue(key);
    cache.delete(key);
    cache.set(key, promise);
    promise.catch(() => cache.delete(key));
    if (cache.size > maxSize) cache.delete(cache.keys().next().value);
    return promise;
  };
}
