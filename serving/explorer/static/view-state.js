// The view state, serialised in the URL fragment to support links and browser history.

const STRING_CODEC = {
  decode: (values) => values[0] ?? "",
  encode: (value) => (value ? [value] : []),
};
const STRING_LIST_CODEC = { decode: (values) => values, encode: (values) => values };
const NUMBER_LIST_CODEC = {
  decode(values) {
    const numbers = values[0] ? values[0].split("_").map(Number) : [];
    return numbers.every(Number.isFinite) ? numbers : [];
  },
  encode: (numbers) => STRING_CODEC.encode(numbers.map((number) => +number.toFixed(6)).join("_")),
};

// Keyed by fragment parameter. Renaming a key breaks existing links.
const FIELD_CODECS = {
  tab: STRING_CODEC,
  item: STRING_CODEC, // item id or upload key of the selected specimen
  space: STRING_CODEC, // embedding space of the map
  colour: STRING_CODEC, // column that the map is coloured by
  only: STRING_LIST_CODEC, // filters, each COLUMN=CLASS
  dots: STRING_CODEC, // non-empty to hide the map's thumbnails
  at: NUMBER_LIST_CODEC, // camera x, y and zoom
  lasso: NUMBER_LIST_CODEC, // x and y of each polygon vertex
  lassoed: STRING_CODEC, // embedding space of the lasso's coordinates
  partner: STRING_CODEC, // item id of the specimen to mix with
  shares: NUMBER_LIST_CODEC, // the partner's mixing weight at each level
  set: NUMBER_LIST_CODEC, // index and value of each overridden code
  maps: STRING_CODEC, // kind of attribution map
  with: STRING_LIST_CODEC, // labels that an edit requires
  without: STRING_LIST_CODEC, // labels that an edit excludes
  gained: STRING_CODEC, // free text that an edit requires
  lost: STRING_CODEC, // free text that an edit excludes
  text: STRING_CODEC, // text search query
};
const HISTORY_DEBOUNCE_MS = 150;

/** The current value of each field. Modify it only through `pushView` and `replaceView`. */
export const view = {};
const subscribers = new Set();
let historyTimer;
let lastCoalesceKey;

function parseFragment(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  return Object.fromEntries(
    Object.entries(FIELD_CODECS).map(([name, codec]) => [
      name,
      codec.decode(parameters.getAll(name)),
    ]),
  );
}

function buildFragment(changes = {}) {
  const parameters = Object.entries(FIELD_CODECS).flatMap(([name, codec]) =>
    codec.encode(changes[name] ?? view[name]).map((value) => [name, value]),
  );
  return `#${new URLSearchParams(parameters)}`;
}

/** All updates round-trip through a fragment, so a shared link reproduces `view` exactly. */
function applyFragment(fragment) {
  const fields = parseFragment(fragment);
  const changedNames = Object.keys(fields).filter((name) => `${fields[name]}` !== `${view[name]}`);
  Object.assign(view, fields);
  for (const subscriber of [...subscribers]) {
    if (!subscriber.isActive()) subscribers.delete(subscriber);
    else if (subscriber.fieldNames.some((name) => changedNames.includes(name)))
      subscriber.onChange();
  }
}

/**
 * Apply `changes` to `view` without adding a history entry.
 * The URL update is debounced because browsers rate-limit `history.replaceState`.
 */
export function replaceView(changes) {
  applyFragment(buildFragment(changes));
  clearTimeout(historyTimer);
  historyTimer = setTimeout(
    () => history.replaceState(null, "", buildFragment()),
    HISTORY_DEBOUNCE_MS,
  );
}

/**
 * Apply `changes` to `view` and add a history entry.
 * Consecutive calls with the same `coalesceKey`, such as a slider element, share one entry.
 */
export function pushView(changes, coalesceKey) {
  if (coalesceKey && coalesceKey === lastCoalesceKey) return replaceView(changes);
  if (buildFragment(changes) === buildFragment()) return;
  lastCoalesceKey = coalesceKey;
  clearTimeout(historyTimer);
  history.replaceState(null, "", buildFragment());
  applyFragment(buildFragment(changes));
  history.pushState(null, "", buildFragment());
}

/** Call `onChange` now and after each change to one of `fieldNames`, until `isActive()` is false. */
export function watchView(fieldNames, onChange, isActive = () => true) {
  subscribers.add({ fieldNames, onChange, isActive });
  onChange();
}

applyFragment(location.hash);
addEventListener("popstate", () => {
  clearTimeout(historyTimer);
  lastCoalesceKey = undefined;
  applyFragment(location.hash);
});
