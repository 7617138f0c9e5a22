"""Explain how an image deviates from its class templates, such as a cat that resembles a bear."""

from dataclasses import dataclass

import numpy as np

from index.templates import Templates, l2_normalise

MAX_EXPLAINED_LABELS, MAX_RELATED_LABELS = 3, 3
RIDGE = 0.3
"""Relative to a label's mean squared environment fraction. Labels may outnumber environments."""


@dataclass(frozen=True)
class LabelExplanation:
    """One predicted label of an image, and the other labels that the image resembles."""

    label: str
    probability: float
    cosine: float
    """Cosine between the image's row of D(s) for this class and the class template."""
    threshold: float
    towards: dict[str, float]
    """Labels whose environments are nearer to the image than to its class, strongest first."""
    away: dict[str, float]
    """Labels whose environments are further from the image. Strengths are in critic units."""

    def __str__(self) -> str:
        fit = f"p {self.probability:.2f}, cosine {self.cosine:.3f}, threshold {self.threshold:.3f}"
        relations = {"more like": self.towards, "less like": self.away}
        clauses = [
            f"{relation} {', '.join(labels)}" for relation, labels in relations.items() if labels
        ]
        return f"{self.label} ({fit})" + (f": {'; '.join(clauses)}" if clauses else "")


def compute_attribute_deviations(
    row: np.ndarray, template: np.ndarray, environments: np.ndarray
) -> np.ndarray:
    """Return (attributes,) how much nearer `row` is than `template` to each one's environments.

    The component along `template` is removed. The residual is apportioned among attributes by ridge
    regression on their fractions of the (attributes, environments) bool `environments`.
    """
    direction = l2_normalise(template)
    fractions = environments / environments.sum(0)
    fractions = fractions - np.outer(fractions @ direction, direction)
    ridge = RIDGE * np.square(fractions).sum(1).mean() + 1e-9
    gram = fractions.T @ fractions + ridge * np.eye(len(row))
    return fractions @ np.linalg.solve(gram, direction * (row @ direction) - row)


def explain_labels(
    templates: Templates, label_names: list[str], features: np.ndarray, probabilities: np.ndarray
) -> list[LabelExplanation]:
    """Explain an image's likeliest label, and up to two more with probability ≥ 0.5.

    `features` is (d,) and `probabilities` is (labels,).
    """
    critics = templates.critics
    explanations: list[LabelExplanation] = []
    inputs = critics.project_features(features[None])[0]
    for label in np.argsort(-probabilities)[:MAX_EXPLAINED_LABELS]:
        if explanations and probabilities[label] < 0.5:
            break
        row, template = critics.affine[label] @ inputs, critics.templates[label]
        deviations = compute_attribute_deviations(row, template, templates.environments)
        deviations = deviations[: len(label_names)]
        deviations[label] = 0
        towards, away = (
            {
                label_names[index]: float(strengths[index])
                for index in np.argsort(-strengths)[:MAX_RELATED_LABELS]
                if strengths[index] > 1e-3
            }
            for strengths in (deviations, -deviations)
        )
        cosine = float(l2_normalise(row) @ l2_normalise(template))
        probability, threshold = float(probabilities[label]), float(templates.thresholds[label])
        explanations.append(
            LabelExplanation(label_names[label], probability, cosine, threshold, towards, away)
        )
    return explanations
