"""Settings of the training loop."""

from typing import Literal

from pydantic import Field

from catalog.runtime.devices import Device
from catalog.runtime.settings import Settings

Precision = Literal["auto", "fp32", "bf16"]


class LoopSettings(Settings):
    device: Device = "auto"
    """`auto` trains on a GPU if one is available. `cuda` fails if none is."""
    precision: Precision = "auto"
    """`auto` uses bf16 on hardware with native support, and fp32 elsewhere. Set `fp32` if the loss
    becomes NaN or infinite."""
    compile_from: int = Field(5000, ge=0)
    """On a GPU, stages with at least this many steps use torch.compile, which starts slowly and
    then runs faster. 0 never compiles: set it on a machine with no C compiler."""
    cuda_graphs: bool = False
    """On a single NVIDIA GPU, replay each GAN or ladder step as a CUDA graph, so that Python does
    not limit small networks. This has not run on a GPU; turn it off if capturing fails."""
    checkpoint_every: int = Field(250, ge=1)
    """Steps between checkpoints. Each also runs validation and saves sample images. Lower it to
    lose less work when a run is interrupted; raise it if validation takes too long."""

    def should_compile(self, step_count: int) -> bool:
        return 0 < self.compile_from <= step_count

    @property
    def inference_device(self) -> Device:
        """The device for a fit's ONNX inference, which may run on another machine than training."""
        return "cpu" if self.device == "cpu" else "auto"
