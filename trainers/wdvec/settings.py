"""Settings of WDVec."""

from typing import Literal

from pydantic import Field, PositiveFloat, ValidationInfo, field_validator

from catalog.runtime.settings import Settings


class TemplateSettings(Settings):
    environments: int = Field(50, ge=1)
    """n_e, the number of environments, in each of which every label gets a critic. Raise it if
    labels occur in many combinations; time and memory grow in proportion. Fewer are used if the
    labels have fewer distinct combinations."""
    attributes: int = Field(0, ge=0)
    """R, the maximum number of labels in an environment. Lower it for narrower environments with
    fewer images; the paper uses about half the labels. 0 allows all labels."""
    components: int = Field(768, ge=1)
    """n_f, the maximum number of principal components that the critics use, or the number of
    outputs of a trained backbone. Lower it to save memory with thousands of labels, at some cost in
    accuracy."""
    mask: Literal["binary", "count"] = "binary"
    """With `count`, an image is weighted in an environment by the number of labels that they share,
    as in Algorithm A1. Try it with solver=sgd."""
    averaging: Literal["weighted", "non-weighted"] = "weighted"
    """`weighted` averages a critic over all images. `non-weighted` averages it separately over the
    class and the environment, which gives rare labels more weight. Compare them with a sweep."""
    ridge: PositiveFloat = 0.2
    """Added to each critic's second moments, with each frozen feature scaled to unit variance.
    Raise it with few labelled images, and lower it with many."""
    normalise: bool = False
    """Scale each image's frozen features to the same norm, so that all images have equal weight. It
    helps with DINOv2."""
    solver: Literal["closed", "sgd"] = "closed"
    """`closed` solves for the critics directly, and is faster. Choose `sgd`, the paper's augmented
    Lagrangian, to train the backbone too."""
    iterations: int = Field(8, ge=1)
    """Closed form: conjugate gradient iterations. Raise it if you lower the ridge."""
    folds: int = Field(4, ge=2)
    """Closed form: cross-validation folds for calibrating probabilities. Raise it if some labels
    have only a few images; each fold is one more fit."""
    steps: int = Field(2000, ge=1)
    """SGD: steps of Adam. Raise it if the validation distance is still rising at the end."""
    batch: int = Field(128, ge=2)
    """SGD: images per step, over all workers. Raise it for rare labels; lower it if a trained
    backbone runs out of memory."""
    learning_rate: PositiveFloat = 5e-3
    """SGD: the critics' learning rate, which decays to zero over the second half of the steps.
    Lower it if the loss oscillates."""
    penalty: PositiveFloat = 0.05
    """SGD: ρ, the weight of the squared constraint violation and the learning rate of its Lagrange
    multiplier. Raise it if `slack` does not fall in the training curves."""
    train_backbone: bool = False
    """SGD: also train the backbone, on random crops and with no ridge. A GPU and thousands of
    labelled images are recommended."""
    trained_share: float = Field(1.0, gt=0, le=1)
    """SGD: the fraction of the backbone's weight tensors that is trained, counted from the last.
    0.25 is ResNet-18's last stage. Lower it for few images, or on a CPU."""
    backbone_learning_rate: PositiveFloat = 1e-4
    """SGD: the learning rate of a trained backbone and its linear layer. Lower it if the validation
    distance falls while the loss improves."""

    @field_validator("train_backbone")
    @classmethod
    def _require_sgd_solver(cls, train_backbone: bool, info: ValidationInfo) -> bool:
        if train_backbone and info.data.get("solver") != "sgd":
            raise ValueError("the closed form needs a frozen backbone, so set templates.solver=sgd")
        return train_backbone
