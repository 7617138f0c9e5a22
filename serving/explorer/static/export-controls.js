// Controls that download a generated image as PNG, or its codes as CSV.

import { downloadResponse } from "./api.js";
import { model } from "./collection.js";
import { createButton, createElement, renderAsync } from "./shared/dom.js";

const EXPORT_WIDTHS = [512, 1024, 2048];
const MAX_EXPORT_HEIGHT = 4096;
const BACKGROUNDS = ["white", "grey", "black", "clear"];
// Shared by the Generate and Edit tabs.
const lastSettings = { width: "1024", background: "white" };

/** Return [select, labelElement] for `lastSettings[settingName]`, from [value, text] `options`. */
function createSettingSelect(label, settingName, options) {
  const select = createElement(
    "select",
    { onchange: () => (lastSettings[settingName] = select.value) },
    options.map(([value, text]) =>
      createElement("option", { value, selected: value === lastSettings[settingName] }, text),
    ),
  );
  return [select, createElement("label", {}, createElement("small", {}, label), select)];
}

function getSizeOptions() {
  const [nativeHeight, nativeWidth] = model.picture;
  const getHeight = (width) => Math.round((width * nativeHeight) / nativeWidth);
  const widths = EXPORT_WIDTHS.filter(
    (width) => width > nativeWidth && getHeight(width) <= MAX_EXPORT_HEIGHT,
  );
  return [
    ["", `${nativeWidth} × ${nativeHeight}`],
    ...widths.map((width) => [`${width}`, `${width} × ${getHeight(width)}`]),
  ];
}

/**
 * Create the export controls.
 * @param {object} specimen Its file name is the stem of the downloaded files' names.
 * @param {string} nameSuffix Appended to the stem.
 * @param {Function} getCodes Returns the 40 codes to export.
 */
export function createExportControls(specimen, nameSuffix, getCodes) {
  const stem = specimen.file.replace(/^.*\//, "").replace(/\.[^.]*$/, "");
  const backgroundOptions = BACKGROUNDS.map((name) => [name, name]);
  const [sizeSelect, sizeLabel] = createSettingSelect("Size", "width", getSizeOptions());
  const [backgroundSelect, backgroundLabel] = createSettingSelect(
    "Background",
    "background",
    backgroundOptions,
  );
  const status = createElement("div");
  function downloadFile(route, extension, options) {
    const fileName = `${stem}-${nameSuffix}.${extension}`;
    renderAsync(
      status,
      () => downloadResponse(route, { codes: getCodes(), ...options }, fileName),
      "Saving…",
    );
  }
  const downloadImage = () =>
    downloadFile("explorer/picture", "png", {
      width: +sizeSelect.value || null,
      background: backgroundSelect.value === "clear" ? null : backgroundSelect.value,
    });
  const buttonRow = createElement(
    "div.row",
    {},
    createButton("Save the image", downloadImage, { className: "primary" }),
    createButton("Save the codes", () => downloadFile("explorer/codes", "csv")),
  );
  return createElement(
    "div.row.export-controls",
    {},
    sizeLabel,
    backgroundLabel,
    buttonRow,
    status,
  );
}
