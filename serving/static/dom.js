// DOM construction, and the loading and error states of asynchronous content.

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0);

/**
 * Create an HTML element.
 * @param {string} selector Tag name with optional classes, such as "div.row".
 * @param {object} properties DOM properties to assign.
 * @param {...*} children Nodes, strings or nested arrays of them. Strings become text nodes, and
 *   falsy values other than 0 are skipped.
 */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tagName), properties);
  if (classNames.length) element.classList.add(...classNames);
  for (const child of flattenChildren(children)) element.append(child);
  return element;
}

/** Replace the children of `parent`. If one of them had the focus, move the focus to `parent`. */
export function setChildren(parent, ...children) {
  const hadFocus = parent.contains(document.activeElement);
  parent.replaceChildren(...flattenChildren(children));
  if (hadFocus) Object.assign(parent, { tabIndex: -1 }).focus({ preventScroll: true });
}

/** Return the element whose id is `id`. */
export const getElement = (id) => document.getElementById(id);

/** Create a button with the children `content` and additional DOM `properties`. */
export const createButton = (content, onclick, properties = {}) =>
  createElement("button", { onclick, ...properties }, content);

/** Create a paragraph of secondary text. */
export const createHint = (...children) => createElement("p.hint", {}, children);

/** Create a figure that contains `image` above `caption`. */
export const createFigure = (image, ...caption) =>
  createElement("figure", {}, image, createElement("figcaption", {}, caption));

/**
 * Create a group of mutually exclusive toggle buttons.
 * @param {string} label Accessible name of the group.
 * @param {Array[]} options A [value, text, title] tuple per button. The title is optional.
 * @param {Function} onSelect Called with the value of the clicked button.
 * @returns {{element: HTMLElement, setValue: Function}} `setValue` sets the pressed button.
 */
export function createToggleGroup(label, options, onSelect) {
  const buttons = options.map(([value, text, title = ""]) =>
    createButton(text, () => onSelect(value), { title }),
  );
  const setValue = (value) =>
    buttons.forEach((button, index) => (button.ariaPressed = options[index][0] === value));
  const element = createElement("div.toggle-group", { role: "group", ariaLabel: label }, buttons);
  return { element, setValue };
}

/** Create an alert that shows `message` followed by `actionButtons`. */
export const createAlert = (message, ...actionButtons) =>
  createElement(
    "div.problem",
    { role: "alert" },
    createElement("span", {}, message),
    actionButtons,
  );

/** Create an alert for `error`, with buttons according to its `requiresReload` and `isRetryable`. */
export const createErrorAlert = (error, onRetry) =>
  createAlert(
    error.message,
    error.requiresReload && createButton("Reload", () => location.reload()),
    error.isRetryable && createButton("Try again", onRetry),
  );

const latestRenderIds = new WeakMap();

/**
 * Show `loadingText` in `parent`, then the result of `loadContent` or its error.
 * A later call with the same `parent` supersedes this one.
 * @param {HTMLElement} parent
 * @param {Function} loadContent Returns the children, or a promise of them. Its argument,
 *   `isCurrent()`, returns false once this call is superseded.
 * @param {string} loadingText
 */
export async function renderAsync(parent, loadContent, loadingText = "Loading…") {
  const renderId = Symbol();
  const isCurrent = () => latestRenderIds.get(parent) === renderId;
  latestRenderIds.set(parent, renderId);
  setChildren(parent, createElement("p.waiting", { role: "status" }, loadingText));
  const content = await (async () => loadContent(isCurrent))().catch((error) =>
    createErrorAlert(error, () => renderAsync(parent, loadContent, loadingText)),
  );
  if (isCurrent()) setChildren(parent, content);
}

/** Create an element and fill it from `loadContent`, as in `renderAsync`. */
export function createAsyncElement(selector, loadContent) {
  const element = createElement(selector);
  renderAsync(element, loadContent);
  return element;
}
