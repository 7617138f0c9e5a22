// Entry point of the workbench page. The URL fragment selects the step.

import { getJson, showError } from "./api.js";
import { createAtlasStep } from "./atlas-step.js";
import { importFile } from "./fields.js";
import { createFitStep } from "./fit-step.js";
import { createMasksStep } from "./masks-step.js";
import { createPhotographsStep } from "./photographs-step.js";
import {
  createReactiveElement,
  getBlockingJobName,
  pollProject,
  updateProject,
} from "./project-state.js";
import { createResultsStep } from "./results-step.js";
import { createElement, getElement, setChildren } from "./shared/dom.js";
import { createTraitsStep } from "./traits-step.js";

const STEPS = [
  { fragment: "#photographs", title: "Photographs", createContent: createPhotographsStep },
  { fragment: "#cutouts", title: "Masks", createContent: createMasksStep },
  { fragment: "#fit", title: "Fit", createContent: createFitStep },
  { fragment: "#atlas", title: "Atlas", createContent: createAtlasStep },
  { fragment: "#traits", title: "Traits", createContent: createTraitsStep },
  { fragment: "#results", title: "Results", createContent: createResultsStep },
];
const TREE_FILE_PATTERN = /\.(tree?|nwk|newick|nex(us)?)$/i;

function renderCurrentStep() {
  const currentStep = STEPS.find((step) => step.fragment === location.hash) ?? STEPS[0];
  const nextStep = STEPS[STEPS.indexOf(currentStep) + 1];
  const links = STEPS.map((step, index) =>
    createElement(
      "a",
      { href: step.fragment, ariaCurrent: step === currentStep ? "step" : null },
      `${index + 1} ${step.title}`,
    ),
  );
  document.title = `${currentStep.title} – Eyespot`;
  document.querySelector("dialog").close();
  setChildren(document.querySelector("nav"), links);
  setChildren(getElement("notice"));
  setChildren(
    document.querySelector("main"),
    createElement("h2", {}, currentStep.title),
    currentStep.createContent(),
    nextStep &&
      createElement(
        "p",
        {},
        createElement("a.next", { href: nextStep.fragment }, `Next: ${nextStep.title}`),
      ),
  );
  scrollTo(0, 0);
}

document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  const [file, ...otherFiles] = event.dataTransfer.files;
  if (otherFiles.length) showError(new Error("Drop one table or tree at a time."));
  else if (file) importFile(TREE_FILE_PATTERN.test(file.name) ? "tree" : "table", file);
};

if (await updateProject(() => getJson("study"))) {
  const formatJobStatus = () => getBlockingJobName() && `Running: ${getBlockingJobName()}`;
  setChildren(
    getElement("running"),
    createReactiveElement("span", getBlockingJobName, formatJobStatus),
  );
  window.onhashchange = renderCurrentStep;
  renderCurrentStep();
  pollProject();
}
