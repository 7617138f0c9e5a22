// Promise-based timers.

/** Return a promise that resolves after `seconds`. */
export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
