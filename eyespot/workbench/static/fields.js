// Layout elements, and form fields that are bound to entries of `project.choices`.

import { showError, uploadFile } from "./api.js";
import { createReactiveElement, project, rescanPhotographs, saveChoices } from "./project-state.js";
import { createButton, createElement, createHint } from "./shared/dom.js";

const MAX_PHOTOGRAPH_OPTIONS = 5000;

/** Create a section with the heading `title`. */
export const createSection = (title, ...children) =>
  createElement("section", {}, createElement("h3", {}, title), children);

/** Create a wrapping row of form fields. */
export const createFieldRow = (...children) => createElement("div.fields", {}, children);

/** Wrap `control` in a label that reads `text`. */
export const createLabel = (text, control) =>
  createElement("label", {}, createElement("span", {}, text), control);

/** Return the last component of `path`. */
export const getBaseName = (path) => path.split("/").pop();

/** Wrap `onClick` so that the second click of a double-click is ignored. */
export const ignoreDoubleClick = (onClick) => (event) => event.detail > 1 || onClick();

/** Create a warning paragraph. */
export const createWarning = (text) => createElement("p.warning-note", {}, text);

/** Create a link that downloads `href` as `fileName`. */
export const createDownloadLink = (href, fileName, text = fileName) =>
  createElement("a", { href, download: fileName }, text);

/** Create a <select>. `selectedValue` is appended to `options` if it is missing. */
function createSelect(options, selectedValue, onChange) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  if (!pairs.some(([value]) => value === selectedValue)) pairs.push([selectedValue, selectedValue]);
  const optionElements = pairs.map(
    ([value, text]) => new Option(text, value, false, value === selectedValue),
  );
  return createElement(
    "select",
    { onchange: ({ target }) => onChange(target.value, target) },
    optionElements,
  );
}

/**
 * Create a drop-down list for `project.choices[choiceName]`. It reverts if the server rejects it.
 * @param {string} label
 * @param {string} choiceName
 * @param {Array} options Values, or [value, text] pairs.
 * @param {object} dependentResets Other choices to set whenever this one changes.
 */
export const createSelectField = (label, choiceName, options, dependentResets = {}) =>
  createLabel(
    label,
    createSelect(options, project.choices[choiceName], async (value, select) => {
      const isSaved = await saveChoices({ ...dependentResets, [choiceName]: value });
      if (!isSaved) select.value = project.choices[choiceName];
    }),
  );

/** Create an input for `project.choices[choiceName]`, with additional DOM `properties`. */
export function createInputField(label, choiceName, properties = {}) {
  const onchange = (event) => saveChoices({ [choiceName]: event.target.value.trim() });
  return createLabel(
    label,
    createElement("input", { value: project.choices[choiceName], onchange, ...properties }),
  );
}

const createCheckbox = (label, properties) =>
  createElement(
    "label.checkbox",
    {},
    createElement("input", { type: "checkbox", ...properties }),
    label,
  );

/** Create a checkbox for the boolean `project.choices[choiceName]`. */
export const createCheckboxField = (label, choiceName) =>
  createCheckbox(label, {
    checked: project.choices[choiceName],
    onchange: (event) => saveChoices({ [choiceName]: event.target.checked }),
  });

/**
 * Create a checkbox per value in `options` for the list `project.choices[choiceName]`.
 * If `emptyError` is given, clearing the last checkbox is rejected with that message.
 */
export function createCheckboxGroup(
  label,
  choiceName,
  options,
  checkedValues = project.choices[choiceName],
  emptyError = "",
) {
  const checkboxes = options.map((value) =>
    createCheckbox(value, { value, checked: checkedValues.includes(value) }),
  );
  const fieldset = createElement("fieldset", {}, createElement("legend", {}, label), checkboxes);
  fieldset.onchange = ({ target }) => {
    const values = [...fieldset.querySelectorAll(":checked")].map((input) => input.value);
    if (values.length || !emptyError) return saveChoices({ [choiceName]: values });
    target.checked = true;
    showError(new Error(emptyError));
  };
  return fieldset;
}

/** Upload `file` as a "table" or a "tree", according to `kind`, and invalidate the inspection. */
export const importFile = (kind, file) => rescanPhotographs(() => uploadFile(kind, file));

/** Create a list of the available files of `kind`, "table" or "tree", and an upload button. */
export function createFileField(label, kind, dependentResets) {
  const input = createElement("input", { type: "file", hidden: true });
  input.onchange = () => importFile(kind, input.files[0]).then(() => (input.value = ""));
  const getOptions = () => [
    ["", "none"],
    ...project.offered[kind].map((path) => [path, getBaseName(path)]),
  ];
  const getDependencies = () => [project.choices[kind], project.offered[kind]];
  return [
    createReactiveElement("div", getDependencies, () =>
      createSelectField(label, kind, getOptions(), dependentResets),
    ),
    createButton(`Open another ${kind}…`, () => input.click()),
    input,
  ];
}

/**
 * Create a drop-down list of `files` with Previous and Next buttons. `onChange(file)` is called
 * immediately with `initialFile`, or the first file if that is not listed, and after each change.
 */
export function createPhotographPicker(files, initialFile, onChange) {
  let currentFile = files.includes(initialFile) ? initialFile : files[0];
  const select = createSelect(files.slice(0, MAX_PHOTOGRAPH_OPTIONS), currentFile, (file) => {
    currentFile = file;
    onChange(file);
  });
  function moveSelection(offset) {
    currentFile = files[(files.indexOf(currentFile) + offset + files.length) % files.length];
    select.value = currentFile;
    onChange(currentFile);
  }
  onChange(currentFile);
  return [
    createLabel("Photograph", select),
    createButton("Previous", () => moveSelection(-1)),
    createButton("Next", () => moveSelection(1)),
  ];
}

/** Create the placeholder for a step that requires a fitted model. */
export const createModelRequiredHint = () =>
  createHint("This needs a model. ", createElement("a", { href: "#fit" }, "Fit one"), " first.");
