"""The backbone interface: stage outputs, pooled and patch features, and a text encoder if any."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class TextTower(nn.Module):
    """A text encoder from (n, length) tokens to (n, w) unit-length embeddings.

    An image's embedding in the same space is the first w of its pooled features.
    """

    def __init__(self, network: nn.Module, tokenizer: Tokenizer) -> None:
        """`tokenizer` must pad as `network` requires, and truncate to its context length."""
        super().__init__()
        self.network, self.tokenizer = network, tokenizer

    def tokenise_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the (n, length) token IDs of `texts`."""
        return torch.tensor([encoding.ids for encoding in self.tokenizer.encode_batch(texts)])

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.normalize(self.network(tokens))


class Backbone(nn.Module):
    """A pretrained image network. Every method takes (n, 3, h, w) images in 0..1.

    `network` receives them normalised by `mean` and the standard `deviation`, and returns each
    stage's (n, c, rows, columns) feature maps, shallowest first. Override `forward` for a network
    with another output format.
    """

    patch_size: int | None = None
    """The patch size in pixels of a vision transformer, whose stages output tokens."""

    def __init__(
        self,
        network: nn.Module,
        mean: Sequence[float] = IMAGENET_MEAN,
        deviation: Sequence[float] = IMAGENET_STD,
        text_tower: TextTower | None = None,
    ) -> None:
        super().__init__()
        self.network, self.text_tower = network, text_tower
        self.mean = nn.Buffer(torch.tensor(mean).view(3, 1, 1))
        self.deviation = nn.Buffer(torch.tensor(deviation).view(3, 1, 1))

    def normalise_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def resize_images(self, images: Tensor) -> Tensor:
        """Return `images` at the input size that `extract_pooled_features` uses."""
        return images

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each stage's (n, c, rows, columns) maps or (n, tokens, c), class token first."""
        outputs = self.network(self.normalise_images(images))
        if getattr(self.network, "output_fmt", "") == "NHWC":
            return [maps.permute(0, 3, 1, 2) for maps in outputs]
        return list(outputs)

    def extract_pooled_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n, d) image features, and the (n, g) features for the ladder's guide loss."""
        stages = self(self.resize_images(images))[-4:]
        if stages[-1].ndim == 3:
            means = [tokens[:, 1:].mean(1) for tokens in stages]
            features = [stages[-1][:, 0], means[-1]]
        else:
            # In a convolutional network, the last stage encodes objects and the others textures.
            features = means = [maps.mean((2, 3)) for maps in stages]
        return torch.cat(features, 1), torch.cat(means[:-1] or means, 1)

    def extract_patch_features(self, images: Tensor) -> Tensor:
        """Return the last stage's output as (n, rows, columns, c)."""
        return self.reshape_to_grid(self(images)[-1], images)

    def extract_hidden_patch_features(self, images: Tensor) -> list[Tensor]:
        """Return every stage's output as (n, rows, columns, c), before any final normalisation."""
        return [self.reshape_to_grid(stage, images) for stage in self(images)]

    def reshape_to_grid(self, stage_output: Tensor, images: Tensor) -> Tensor:
        """Return `stage_output` as (n, rows, columns, c), without class or register tokens.

        Raise ValueError if it is a token sequence and `patch_size` is not set.
        """
        if stage_output.ndim == 4:
            return stage_output.permute(0, 2, 3, 1)
        if not self.patch_size:
            raise ValueError("it has no patch_size, so its tokens do not form a grid")
        rows, columns = (side // self.patch_size for side in images.shape[2:])
        return stage_output[:, -rows * columns :].unflatten(1, (rows, columns))


def convert_pixels_to_input(pixels: Tensor) -> Tensor:
    """Convert (n, h, w, 3) in 0..255 to (n, 3, h, w) in 0..1."""
    return pixels.permute(0, 3, 1, 2).float() / 255


class PooledBackbone(nn.Module):
    """`Backbone.extract_pooled_features` as a module on (n, h, w, 3) pixels, to train or export.

    It removes the backbone's text encoder, which would only enlarge checkpoints.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        # This attribute name is a state-dict key in stored checkpoints.
        self.stages = backbone
        backbone.text_tower = None

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.stages.extract_pooled_features(convert_pixels_to_input(pixels))
