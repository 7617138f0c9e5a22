// Record a keep or drop decision per image. Findings that show the same image share its decision.
const figures = [...document.querySelectorAll("figure[data-file]")];
const findings = [...document.querySelectorAll("main li")];
const getImageKey = ({ dataset }) => JSON.stringify([dataset.id, dataset.file, dataset.object]);
const imageKeys = new Set(figures.map(getImageKey));
const storageKey = `eyespot audit ${location.pathname}`;
const decisions = new Map();
let storageWarning = "";

/** Call `operation(localStorage)`. Set `storageWarning` if storage is unavailable. */
function accessStorage(operation) {
  try {
    operation(localStorage);
  } catch {
    storageWarning = " This browser will not remember them.";
  }
}

function renderDecisions() {
  for (const figure of figures)
    for (const input of figure.querySelectorAll("input"))
      input.checked = input.value === decisions.get(getImageKey(figure));
  const pageDecisions = [...imageKeys].map((key) => decisions.get(key)).filter(Boolean);
  const dropCount = pageDecisions.filter((decision) => decision === "drop").length;
  document.querySelector("[role=status]").textContent =
    `${pageDecisions.length} of ${imageKeys.size} decided, ${dropCount} to drop.${storageWarning}`;
}

function saveDecision(figure, decision) {
  decisions.set(getImageKey(figure), decision);
  accessStorage((storage) => storage.setItem(storageKey, JSON.stringify([...decisions])));
  renderDecisions();
}

function loadDecisions() {
  accessStorage((storage) => {
    for (const entry of JSON.parse(storage.getItem(storageKey)) ?? []) decisions.set(...entry);
  });
  renderDecisions();
}

/** Quote `text` for CSV. Prefix an apostrophe if a spreadsheet would evaluate it as a formula. */
function escapeCsvValue(text) {
  const literalText = /^(\s*[=+\-@]|[\t\r])/.test(text) ? `'${text}` : text;
  return `"${literalText.replaceAll('"', '""')}"`;
}

function downloadDecisions() {
  const nameColumns = "objects" in document.body.dataset ? ["file", "object"] : ["file"];
  const rows = [...imageKeys]
    .filter((key) => decisions.has(key))
    .map((key) => {
      const [id, ...nameValues] = JSON.parse(key).map(escapeCsvValue);
      return [...nameValues.slice(0, nameColumns.length), decisions.get(key), id];
    });
  const lines = [[...nameColumns, "decision", "id"], ...rows].map((row) => `${row}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines));
  link.download = "decisions.csv";
  link.click();
}

/** J and K move the focus. A keeps all of a finding's images; D drops the first, F the second. */
function handleShortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const currentFinding = event.target.closest("main li");
  const findingFigures = [...(currentFinding?.querySelectorAll("figure[data-file]") ?? [])];
  // -1 for A, and -2 for a key that is not a decision.
  const dropIndex = ["a", "d", "f"].indexOf(key) - 1;
  const isDecision = currentFinding && dropIndex >= -1 && dropIndex < findingFigures.length;
  if (!isDecision && key !== "j" && key !== "k") return;
  event.preventDefault();
  if (isDecision)
    findingFigures.forEach((figure, index) => {
      // D and F do not overwrite the other image's decision, which may be from another finding.
      if (index === dropIndex) saveDecision(figure, "drop");
      else if (dropIndex < 0 || !decisions.has(getImageKey(figure))) saveDecision(figure, "keep");
    });
  const nextFinding = currentFinding
    ? findings[findings.indexOf(currentFinding) + (key === "k" ? -1 : 1)]
    : findings.find((finding) => finding.getBoundingClientRect().bottom > 0);
  nextFinding?.focus();
}

document.addEventListener("change", ({ target }) =>
  saveDecision(target.closest("figure"), target.value),
);
document.addEventListener("keydown", handleShortcut);
document.querySelector("footer button").addEventListener("click", downloadDecisions);
window.addEventListener("storage", loadDecisions);
loadDecisions();
