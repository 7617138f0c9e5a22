"""Train the ladder on an atlas: first its MLPs on principal components, and then its blocks."""

from copy import deepcopy

import numpy as np
import torch

from trainers.ladder.bands import compute_band_costs
from trainers.ladder.components.networks import ComponentDecoder, ComponentEncoder
from trainers.ladder.components.training import MlpTrainer, initialise_as_pca
from trainers.ladder.method import LadderMethod

MLP_STEPS_PER_STEP, MAX_MLP_STEPS = 8, 8000
MAX_MLP_IMAGES, BAND_EXAMPLE_COUNT = 16384, 64


class ComponentLadderMethod(LadderMethod):
    """A `LadderMethod` for settings with `uses_components`."""

    def _get_networks(self) -> tuple[ComponentEncoder, ComponentDecoder]:
        encoder, decoder = self.ladder.encoder, self.ladder.decoder
        assert isinstance(encoder, ComponentEncoder) and isinstance(decoder, ComponentDecoder)
        return encoder, decoder

    def initialise_weights(self, generator: torch.Generator, step_count: int) -> None:
        """Fit the components unless a checkpoint has supplied them, and train the MLPs."""
        encoder, decoder = deepcopy(self._get_networks())
        encoder, decoder, training = encoder.cpu(), decoder.cpu(), self.training
        if not encoder.projection.axes.any():
            initialise_as_pca(encoder, decoder, self.iter_fit_batches)
        indices = training.get_fixed_sample_indices(MAX_MLP_IMAGES)
        batches = self._iter_cpu_batches(training, indices)
        coefficients = torch.cat([encoder.projection(batch[:, :3]) for batch in batches])
        rows = np.tile(training.rows[indices], 1 + self.uses_mirroring)
        examples = training.load_images(indices[:BAND_EXAMPLE_COUNT], torch.device("cpu"))
        trainer = MlpTrainer(
            encoder,
            decoder,
            self.settings,
            coefficients,
            self._load_guide_features(rows),
            compute_band_costs(examples[:, :3]),
        )
        trainer.train_mlps(min(MLP_STEPS_PER_STEP * step_count, MAX_MLP_STEPS), generator)
        self.ladder.encoder.load_state_dict(encoder.state_dict())
        self.ladder.decoder.load_state_dict(decoder.state_dict())

    def run_validation(self) -> tuple[dict[str, float], np.ndarray]:
        """Validate with and without the blocks' residuals, and keep the better variant."""
        results = []
        for is_enabled in (False, True):
            self._enable_blocks(is_enabled)
            results.append(super().run_validation())
        without_blocks, with_blocks = (metrics["validation_psnr"] for metrics, _ in results)
        self._enable_blocks(is_better := with_blocks >= without_blocks)
        metrics, samples = results[is_better]
        return metrics | {"psnr_without_blocks": without_blocks}, samples

    def _enable_blocks(self, is_enabled: bool) -> None:
        for network in self._get_networks():
            network.gain.is_enabled.fill_(is_enabled)
