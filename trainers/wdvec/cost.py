"""Estimate the memory of WDVec's critics."""

from trainers.wdvec.settings import TemplateSettings


def estimate_critic_memory(
    class_count: int, environment_count: int, feature_count: int, settings: TemplateSettings
) -> int:
    """Return the bytes needed to fit the critics on a backbone with `feature_count` features."""
    max_components = settings.components if settings.train_backbone else feature_count
    input_count = 1 + min(settings.components, max_components)
    # With SGD, each weight has a gradient, two Adam moments and two temporaries in the loss.
    copies = 6 if settings.solver == "sgd" else 1
    return 4 * environment_count * input_count * (copies * class_count + 2 * input_count)
