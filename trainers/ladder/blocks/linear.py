"""Each level's linear heads, for images registered to an atlas, whose pixels correspond.

The encoder is a PCA of one frequency band of the log image, and the decoder is its least-squares
inverse. They need no training, cost less than a convolution, and generate only variation that the
specimens show. Where the blocks are trained, the decoder is fine-tuned too.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from catalog.codes import CODES_PER_LEVEL
from catalog.images.pixels import LOG_OFFSET
from trainers.ladder.blocks.layers import GridSize, create_constant
from trainers.ladder.blocks.pyramid import LaplacianPyramid, MatrixResize, compute_log_colours

CLIP_STD_MULTIPLE = 4.0
"""Bands are clipped at this many standard deviations, so that no code models a tear or a pin."""
COMMUNALITY_BLUR_FRACTION = 0.022
"""The σ of the blur that averages communality, as a fraction of the image size."""
RIDGE_PENALTY = 10.0
"""The decoder's ridge, equal to this many extra specimens with a unit code and a zero band."""
BatchFactory = Callable[[], Iterator[Tensor]]
"""Yields the same (n, 4, h, w) batches on every call."""


class BandEncoder(nn.Module):
    """A weighted PCA from one frequency band to its level's codes."""

    def __init__(self, channels: int, grid_size: GridSize) -> None:
        super().__init__()
        self.mean = create_constant(channels, *grid_size)
        self.weight = create_constant(1, *grid_size)
        self.limit = create_constant(1, value=torch.inf)
        self.centre = create_constant(CODES_PER_LEVEL)
        self.axes = create_constant(channels * grid_size[0] * grid_size[1], CODES_PER_LEVEL)

    def flatten_weighted_band(self, band: Tensor) -> Tensor:
        """Centre, clip and weight an (n, c, h, w) band, and return it as (n, c * h * w)."""
        return ((band - self.mean).clamp(-self.limit, self.limit) * self.weight).flatten(1)

    def forward(self, band: Tensor) -> Tensor:
        return self.flatten_weighted_band(band) @ self.axes - self.centre

    def fit_components(self, bands: Tensor, interior_weights: Tensor, blur: MatrixResize) -> None:
        """Fit the PCA to (n, c, h, w) `bands`, overwriting them. The codes get unit variance.

        Each pixel is weighted by `interior_weights` and by its communality: the fraction of its
        variance that a first PCA explains, smoothed by `blur`. The second PCA therefore ignores
        legs, pins and the texture of wing scales.
        """
        self.mean.copy_(bands.mean(0))
        variance = (bands.var(0, correction=0) * interior_weights).mean() / interior_weights.mean()
        self.limit.fill_(CLIP_STD_MULTIPLE * variance.sqrt())
        bands.sub_(self.mean).clamp_(-self.limit, self.limit).mul_(interior_weights)
        rows = bands.flatten(1)
        explained = (_compute_pca(rows)[1].T @ rows).view(-1, *bands.shape[1:])
        common, total = (blur(maps.norm(dim=0).square().sum(0)) for maps in (explained, bands))
        communality = common / (total + 1e-4 * total.mean() + 1e-12)
        self.weight.copy_(interior_weights * communality)
        row_mean = bands.mul_(communality).flatten(1).mean(0)
        eigenvalues, scores = _compute_pca(rows.sub_(row_mean))
        is_significant = eigenvalues > 1e-5 * eigenvalues[0] + 1e-8
        scale = torch.where(is_significant, len(rows) ** 0.5 / eigenvalues, 0)
        self.axes[:, : len(eigenvalues)] = rows.T @ (scores * scale)
        self.centre.copy_(row_mean @ self.axes)


def _compute_pca(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (k,) eigenvalues and (n, k) unit scores of the top components of (n, d) `rows`."""
    decomposition = torch.linalg.eigh(rows @ rows.T)
    eigenvalues, scores = (part.flip(-1)[..., :CODES_PER_LEVEL] for part in decomposition)
    # Make the signs independent of the LAPACK build. Use only the first half of the rows, because
    # the second half may be their mirror images.
    return eigenvalues, scores * torch.where((scores[: len(rows) // 2] ** 3).sum(0) < 0, -1, 1)


class LinearEncoder(nn.Module):
    """One `BandEncoder` per level, on the Laplacian pyramid of the log image."""

    def __init__(self, image_size: GridSize) -> None:
        super().__init__()
        self.pyramid = LaplacianPyramid(image_size)
        channels = (1, 3, 3, 3)
        self.levels = nn.ModuleList(map(BandEncoder, channels, self.pyramid.grid_sizes))

    def split_bands(self, images: Tensor) -> list[Tensor]:
        """Return the log image's bands. The finest has lightness only: cameras subsample colour."""
        finest, *coarser = self.pyramid.split_bands(compute_log_colours(images))
        return [finest.mean(1, keepdim=True), *coarser]

    def forward(self, images: Tensor) -> Tensor:
        """Encode (n, 3, h, w) images on white to (n, LEVEL_COUNT, CODES_PER_LEVEL)."""
        pairs = zip(self.levels, self.split_bands(images), strict=True)
        return torch.stack([level(band) for level, band in pairs], 1)

    def fit_components(self, iter_batches: BatchFactory) -> None:
        """Fit every level's PCA to the images from `iter_batches`."""
        alpha = torch.cat([batch[:, 3:].mean(0, keepdim=True) for batch in iter_batches()]).mean(0)
        image_size = self.pyramid.grid_sizes[0]
        smooth_alpha = MatrixResize(image_size, image_size, max(0.5, 2 * self.pyramid.scale))(alpha)
        # Exclude the outline, where the white background's variance would dominate every code.
        interior = ((smooth_alpha / smooth_alpha.max() - 0.8) / 0.17).clamp(0, 1)
        bands = zip(*(self.split_bands(batch[:, :3]) for batch in iter_batches()), strict=True)
        weights = self.pyramid.build_gaussian_pyramid(interior)
        for level, parts, weight in zip(self.levels, bands, weights, strict=True):
            grid = weight.shape[1], weight.shape[2]
            sigma = max(1, COMMUNALITY_BLUR_FRACTION * (grid[0] * grid[1]) ** 0.5)
            assert isinstance(level, BandEncoder)
            level.fit_components(torch.cat(parts), weight, MatrixResize(grid, grid, sigma))


class LinearDecoder(nn.Module):
    """A linear map from codes to four planes: the log of the straight RGB colours, and alpha."""

    def __init__(self, image_size: GridSize) -> None:
        super().__init__()
        self.pyramid = LaplacianPyramid(image_size)
        self.mean = nn.Parameter(torch.zeros(4, *image_size))
        sizes = (4 * height * width for height, width in self.pyramid.grid_sizes)
        # Each level's basis images, one per code. The name is a stored state-dict key.
        self.pictures = nn.ParameterList(torch.zeros(CODES_PER_LEVEL, size) for size in sizes)

    def forward(self, codes: Tensor) -> Tensor:
        """Decode (n, LEVEL_COUNT, CODES_PER_LEVEL) codes to (n, 4, h, w) planes."""
        bands = [
            (codes[:, level] @ self.pictures[level]).unflatten(1, (4, *grid))
            for level, grid in enumerate(self.pyramid.grid_sizes)
        ]
        return self.mean + self.pyramid.merge_bands(bands)

    @torch.no_grad()
    def fit_least_squares(self, iter_batches: BatchFactory, encoder: LinearEncoder) -> None:
        """Fit the mean and each level's basis by ridge regression on the codes of `encoder`."""
        weight_sum = torch.full_like(self.mean, 1e-3)
        for batch in iter_batches():
            self.mean.add_((_convert_to_log_planes(batch) * _get_plane_weights(batch)).sum(0))
            weight_sum += _get_plane_weights(batch).sum(0)
        self.mean.div_(weight_sum)
        gram_matrices = self.mean.new_zeros(len(self.pictures), CODES_PER_LEVEL, CODES_PER_LEVEL)
        for batch in iter_batches():
            codes = encoder(batch[:, :3]).transpose(0, 1)
            gram_matrices += codes.mT @ codes
            residuals = (_convert_to_log_planes(batch) - self.mean) * _get_plane_weights(batch)
            bands = self.pyramid.split_bands(residuals)
            for basis, level_codes, band in zip(self.pictures, codes, bands, strict=True):
                basis += level_codes.T @ band.flatten(1)
        gram_matrices.diagonal(dim1=1, dim2=2).add_(RIDGE_PENALTY)
        for basis, gram in zip(self.pictures, gram_matrices, strict=True):
            basis.copy_(gram.inverse() @ basis)


def _convert_to_log_planes(images: Tensor) -> Tensor:
    """Convert (n, 4, h, w) images on white to log straight RGB and alpha."""
    colours, alpha = images.split(3, 1)
    return torch.cat([compute_log_colours(1 - (1 - colours) / alpha.clamp(min=1e-3)), alpha], 1)


def _get_plane_weights(images: Tensor) -> Tensor:
    """Return (n, 4, h, w) regression weights: alpha for the colours, and 1 for alpha itself."""
    alpha = images[:, 3:]
    return torch.cat([alpha.expand(-1, 3, -1, -1), torch.ones_like(alpha)], 1)


def composite_log_planes(planes: Tensor) -> Tensor:
    """Convert `LinearDecoder` planes to (n, 4, h, w) images on white, sharpening the alpha edge."""
    log_colours, alpha = planes.split(3, 1)
    alpha = functional.hardtanh(1.5 * alpha - 0.25, 0, 1)
    darkness = 1 + LOG_OFFSET - functional.hardtanh(log_colours, -30, 0.5).exp()
    return torch.cat([1 - alpha * darkness, alpha], 1)
