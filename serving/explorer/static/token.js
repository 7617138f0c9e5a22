// Prompt for the server's bearer token and store it in sessionStorage.

import { getElement } from "./shared/dom.js";

const STORAGE_KEY = "eyespot-token";
let pendingPrompt;

/** Return the stored token, or null. */
export const getToken = () => sessionStorage.getItem(STORAGE_KEY);

/**
 * Prompt for a token, unless `rejectedToken` has already been replaced. Concurrent calls share
 * one dialog, and the returned promise resolves when the new token is stored.
 */
export function promptForToken(rejectedToken) {
  if (getToken() !== rejectedToken) return;
  pendingPrompt ??= new Promise((resolve) => {
    const dialog = getElement("token");
    const input = dialog.querySelector("[type=password]");
    dialog.querySelector(".problem").hidden = rejectedToken === null;
    dialog.onclose = () => {
      sessionStorage.setItem(STORAGE_KEY, input.value.trim());
      input.value = "";
      pendingPrompt = null;
      resolve();
    };
    dialog.showModal();
  });
  return pendingPrompt;
}
