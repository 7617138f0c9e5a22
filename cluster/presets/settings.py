"""Settings of a fit on a Ray cluster."""

from pydantic import Field

from catalog.runtime.settings import Settings


class ClusterSettings(Settings):
    cores: int = Field(8, ge=1)
    """The maximum CPU cores per worker on a cluster. A worker uses fewer on smaller nodes."""
    wait: int = Field(600, ge=0)
    """The timeout in seconds for CPUs and GPUs that are busy, or that an autoscaler must add."""
