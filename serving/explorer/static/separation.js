// Report which ladder levels best separate the column that the map is coloured by.

import { LEVELS, fetchSeparation, formatSpaceName } from "./collection.js";
import { createElement } from "./shared/dom.js";
import { formatPercent } from "./shared/format.js";

const LIST_FORMAT = new Intl.ListFormat("en-GB");

function formatConclusion(columnName, bestLevels) {
  if (!bestLevels.length) return `No level was found to separate ${columnName}.`;
  if (bestLevels.length === LEVELS.length)
    return `Every level separates ${columnName}, none clearly best.`;
  return `${columnName} is best separated at ${LIST_FORMAT.format(bestLevels.map(formatSpaceName))}.`;
}

/** Fetch the separation scores of `columnName` and return their summary as DOM children. */
export async function loadSeparationSummary(columnName) {
  const { scores, best: bestLevels } = await fetchSeparation(columnName);
  const scoreTexts = Object.entries(scores).map(
    ([level, score]) => `${level}\u00a0${formatPercent(Math.max(0, score))}`,
  );
  if (!scoreTexts.length)
    return `Too few specimens differ in ${columnName} to say which level separates it.`;
  return [
    createElement("strong", {}, formatConclusion(columnName, bestLevels)),
    ` Neighbouring specimens’ agreement beyond chance: ${scoreTexts.join(", ")}.`,
  ];
}
