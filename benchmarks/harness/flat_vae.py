"""A baseline VAE with the ladder's slim blocks and all 40 codes at the top level."""

from torch import Tensor, nn

from catalog.codes import CODES_PER_LEVEL, LEVEL_COUNT
from trainers.cuda_graph import TensorDict
from trainers.images import Canvas
from trainers.ladder.blocks import slim
from trainers.ladder.blocks.layers import CodeHead
from trainers.ladder.losses import compute_neighbour_loss, compute_pixel_loss
from trainers.ladder.method import LadderMethod
from trainers.ladder.networks import LadderAutoencoder, LadderDecoder
from trainers.ladder.settings import LadderSettings

LATENT_SIZE = LEVEL_COUNT * CODES_PER_LEVEL
KL_WEIGHT = 0.03
"""β, the weight of the KL divergence in nats."""


class _FlatEncoder(nn.Module):
    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            *(block for block, _ in slim.create_encoder_levels(settings.widths, canvas))
        )
        self.head = CodeHead(
            settings.widths[3], slim.compute_grid_sizes(canvas)[1][3], 2 * LATENT_SIZE
        )

    def compute_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior's mean and log variance, each (n, LATENT_SIZE)."""
        mean, log_variance = self.head(self.blocks(images * 2 - 1)).chunk(2, 1)
        return mean, log_variance - 4

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_posterior(images)[0].unflatten(1, (LEVEL_COUNT, CODES_PER_LEVEL))


class _FlatDecoderBlocks(slim.DecoderBlocks):
    def __init__(self, widths: tuple[int, ...], canvas: Canvas) -> None:
        super().__init__(widths, canvas)
        self.top = nn.Sequential(nn.Linear(LATENT_SIZE, widths[3] + CODES_PER_LEVEL), nn.ReLU())

    def forward(self, codes: Tensor) -> Tensor:
        """Decode `codes`. The finer levels get a learned position map in place of codes."""
        maps = self.coarse(self.top(codes.flatten(1)))
        for level in (1, 0):
            position_maps = self.spreads[level](codes.new_ones(1, CODES_PER_LEVEL)).expand(
                len(codes), -1, -1, -1
            )
            maps = self.blocks[level](
                slim.concatenate_feature_maps(self.rises[level](maps), position_maps)
            )
        return self.paint(maps)


class _FlatAutoencoder(LadderAutoencoder):
    def __init__(self, settings: LadderSettings, canvas: Canvas) -> None:
        nn.Module.__init__(self)
        self.encoder, self.decoder = _FlatEncoder(settings, canvas), LadderDecoder(settings, canvas)
        self.decoder.turn = nn.Identity()
        self.decoder.descent = _FlatDecoderBlocks(settings.widths, canvas)


class FlatVae(LadderMethod):
    """Training of the flat VAE with the ladder's optimiser, augmentation and guide loss."""

    network_class = _FlatAutoencoder

    def compute_losses(self, inputs: TensorDict) -> TensorDict:
        settings = self.settings
        mean, log_variance = self.ladder.encoder.compute_posterior(inputs["images"])
        codes = mean + (log_variance / 2).exp() * inputs["prior"].flatten(1)
        kl_divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        pixel_loss = compute_pixel_loss(self.ladder.decoder(codes), inputs["targets"])
        guide_loss = compute_neighbour_loss(mean, inputs["guide_features"])
        loss = (
            settings.pixel_weight * pixel_loss
            + KL_WEIGHT * kl_divergence
            + settings.guide_weight * guide_loss
        )
        return {"loss": loss, "pixel": pixel_loss, "rate": kl_divergence}
