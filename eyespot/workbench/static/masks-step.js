// Step 2: preview the segmentation masks, least certain first. They update after each correction.

import { buildApiUrl, postJson, showError } from "./api.js";
import { createSection, createWarning, getBaseName } from "./fields.js";
import { openMaskEditor } from "./mask-editor.js";
import { fetchInspection, getBlockingJobName } from "./project-state.js";
import {
  createAsyncElement,
  createButton,
  createElement,
  createHint,
  setChildren,
} from "./shared/dom.js";
import { formatCount } from "./shared/format.js";
import { sleep } from "./shared/timers.js";

const PAGE_SIZE = 24;
const RECOMMENDED_MASK_COUNT = 8;
const POLL_INTERVAL_SECONDS = 0.5;

function formatStatus({
  cutouts: previews,
  unseen: pendingCount,
  behind: staleCount,
  photographs: photographCount,
}) {
  if (getBlockingJobName()) return "Paused while another job is running.";
  if (pendingCount) return `Segmenting: ${previews.length} of ${previews.length + pendingCount}…`;
  if (staleCount)
    return `Learning from your masks: ${formatCount(staleCount, "photograph")} to go…`;
  const sampleText =
    previews.length < photographCount ? ` They are a sample of the ${photographCount}.` : "";
  return `All ${previews.length} are up to date.${sampleText}`;
}

async function loadStepContent() {
  const { sizesByFile } = await fetchInspection();
  const predictedGrid = createElement("div.cards");
  const correctedGrid = createElement("div.cards");
  const status = createHint();
  const warningList = createElement("div.stack");
  const cardsByFile = new Map();
  // The last response of /api/cutouts. A preview's `drawn` is truthy if the user saved its mask.
  let segmentation = null;
  let fileOrder = [];
  let visibleCount = PAGE_SIZE;
  let isOrderFrozen = false;

  function createCard(file) {
    const hasSavedMask = () => segmentation.cutouts.find((preview) => preview.file === file).drawn;
    const onclick = () => openMaskEditor(file, sizesByFile.get(file), hasSavedMask);
    return createElement(
      "button.card",
      { onclick, title: file },
      createElement("img", { alt: "" }),
      createElement("span", {}, getBaseName(file)),
      createElement("small"),
    );
  }
  function updateCard({ file, certainty, drawn: savedMask, version }) {
    if (!cardsByFile.has(file)) cardsByFile.set(file, createCard(file));
    const card = cardsByFile.get(file);
    const [image, , caption] = card.children;
    const src = buildApiUrl("cutout", { file, version, drawn: savedMask });
    if (image.getAttribute("src") !== src) image.src = src;
    caption.textContent = savedMask ? "your mask" : `certainty ${certainty.toFixed(2)}`;
    return card;
  }
  function updateGrid(grid, previews) {
    const cards = previews.map(updateCard);
    if (
      cards.length !== grid.children.length ||
      cards.some((card, index) => grid.children[index] !== card)
    )
      grid.replaceChildren(...cards);
  }
  /** The order is frozen once every photograph is segmented, so that changes are easy to see. */
  function renderPreviews(shouldSort = !isOrderFrozen) {
    const previewsByFile = new Map(segmentation.cutouts.map((preview) => [preview.file, preview]));
    if (shouldSort) fileOrder = [...previewsByFile.keys()];
    const corrected = segmentation.cutouts.filter((preview) => preview.drawn);
    const predicted = fileOrder
      .map((file) => previewsByFile.get(file))
      .filter((preview) => preview && !preview.drawn);
    updateGrid(predictedGrid, predicted.slice(0, visibleCount));
    updateGrid(correctedGrid, corrected);
    isOrderFrozen = !segmentation.unseen;
    status.textContent = formatStatus(segmentation);
    const tooFewMasksText = `With ${formatCount(corrected.length, "mask")}, the fit may segment worse than with none. Correct about ${RECOMMENDED_MASK_COUNT}.`;
    setChildren(
      warningList,
      segmentation.warning && createWarning(segmentation.warning),
      corrected.length > 0 &&
        corrected.length < RECOMMENDED_MASK_COUNT &&
        createHint(tooFewMasksText),
    );
  }
  function showNextPage() {
    visibleCount += PAGE_SIZE;
    renderPreviews(false);
  }
  async function pollPreviews() {
    do {
      const visibleFiles = [...predictedGrid.children].map((card) => card.title);
      segmentation = await postJson("cutouts", visibleFiles);
      renderPreviews();
      await sleep(POLL_INTERVAL_SECONDS);
    } while (predictedGrid.isConnected);
  }
  pollPreviews().catch(showError);
  const sortButton = createButton("Sort again", () => renderPreviews(true));
  return [
    createSection(
      "Least certain first",
      createElement(
        "p",
        {},
        "Blue marks the background. If each specimen is whole, go on to the fit, which removes most mounts and pins by itself. Otherwise press an image to correct its mask: the other masks learn from it.",
      ),
      createElement("div.row", {}, sortButton, status),
      warningList,
      predictedGrid,
      createElement("div.row", {}, createButton("Show more", showNextPage)),
    ),
    createSection(
      "Your masks",
      createHint("They are saved in eyespot-study/masks, and the fit learns from them."),
      correctedGrid,
    ),
  ];
}

/** Create the content of the Masks step. */
export const createMasksStep = () => createAsyncElement("div.stack", loadStepContent);
