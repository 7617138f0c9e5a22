// Lasso selection on the map: the point-in-polygon test, the summary and the CSV export.

import { downloadResponse } from "./api.js";
import { fetchPositions, model, overview } from "./collection.js";
import { createButton, createElement, renderAsync } from "./shared/dom.js";
import { formatCount } from "./shared/format.js";
import { clamp } from "./shared/math.js";
import { pushView, view } from "./view-state.js";

const BAND_COUNT = 256;

/** Store `path`, in canvas pixels, as the lasso. Simplifying it would change the selection. */
export const setLasso = (path, camera, space) =>
  pushView({ lasso: path.flatMap((point) => camera.toMap(...point)), lassoed: space });

/** Remove the lasso from the view. */
export const clearLasso = () => pushView({ lasso: [], lassoed: "" });

const getBandIndex = (y) => clamp(Math.floor(y * BAND_COUNT), 0, BAND_COUNT - 1);

/** Index a polygon's edges by horizontal band. `coordinates` is interleaved x and y. */
function groupEdgesByBand(coordinates) {
  const bands = Array.from({ length: BAND_COUNT }, () => []);
  for (let index = 0; index < coordinates.length; index += 2) {
    const [x1, y1] = [coordinates[index], coordinates[index + 1]];
    const [x2, y2] = [coordinates.at(index - 2), coordinates.at(index - 1)];
    for (let band = getBandIndex(Math.min(y1, y2)); band <= getBandIndex(Math.max(y1, y2)); band++)
      bands[band].push({ x1, y1, x2, y2 });
  }
  return bands;
}

/** Return the `rows` inside the lasso by the nonzero winding rule, or null if there is no lasso. */
export async function selectRowsInLasso(rows) {
  if (view.lasso.length < 6 || !view.lassoed) return null;
  const bands = groupEdgesByBand(view.lasso);
  const positions = await fetchPositions(view.lassoed);
  return rows.filter((row) => {
    const x = positions[2 * row];
    const y = positions[2 * row + 1];
    let windingNumber = 0;
    for (const { x1, y1, x2, y2 } of bands[getBandIndex(y)]) {
      if (y1 > y !== y2 > y && x < x1 + ((y - y1) / (y2 - y1)) * (x2 - x1))
        windingNumber += y1 > y ? 1 : -1;
    }
    return windingNumber !== 0;
  });
}

const downloadRows = (rows) =>
  downloadResponse(
    "explorer/group",
    { ids: Array.from(rows, (row) => overview.ids[row]) },
    "group.csv",
  );

/** Create the row counts under the map, with export controls unless `lassoRows` is null. */
export function createSelectionSummary(filteredRows, lassoRows) {
  const rowCount = overview.ids.length;
  const totalText =
    formatCount(rowCount, "specimen") +
    (rowCount < model.items ? `, a random sample of ${model.items.toLocaleString("en")}` : "");
  const filteredText =
    filteredRows.length < rowCount
      ? `${filteredRows.length.toLocaleString("en")} of ${totalText}`
      : totalText;
  if (!lassoRows) {
    const text = filteredRows.length ? filteredText : "No specimen passes these filters.";
    return createElement("span", { role: "status" }, text);
  }
  const exportStatus = createElement("span");
  const exportRows = () =>
    renderAsync(exportStatus, () => downloadRows(lassoRows), "Writing the table…");
  return [
    createElement(
      "strong",
      { role: "status" },
      `${lassoRows.length.toLocaleString("en")} in the group`,
    ),
    createElement("span", {}, `out of ${filteredText}`),
    createButton("Export CSV", exportRows, { className: "primary", disabled: !lassoRows.length }),
    createButton("Clear", clearLasso),
    exportStatus,
  ];
}
