"""The settings of the trained segmenter."""

from pydantic import Field

from catalog.runtime.settings import Settings


class SegmentSettings(Settings):
    backbone: str = "facebook/dinov2-small"
    """A DINOv2 network in transformers' format, as a hub name or local directory. It stays frozen.
    A larger network handles clutter better, and is slower on every photograph."""
    size: int = Field(336, ge=64, le=1036)
    """The side of the network's square input, rounded down to whole patches. Increase it if masks
    lose fins, legs or tails; segmentation time grows with its square."""
    views: int = Field(32, ge=2)
    """The number of augmented training images, each costing one pass through the backbone. Increase
    it if the specimens' poses vary more than those in the masks."""
    backgrounds: int = Field(10, ge=0)
    """The number of photographs without a mask whose backgrounds are used for augmentation.
    Increase it if masks include backgrounds unlike those of the masked photographs."""
    steps: int = Field(200, ge=1)
    """The training steps of the patch head, and of the edge network. Increase it if you have more
    than about 30 masks."""
