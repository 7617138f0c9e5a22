"""Look up a model's networks by name, to run directly or in a server's thread pool."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from catalog.runtime.devices import Device
from catalog.runtime.parallel import Lazy
from serving.model.inference.batching import InferencePool, Network
from serving.model.inference.graph import OnnxGraph
from serving.model.manifest import GraphEntry


class NetworkRegistry:
    """Maps names to callable networks, which run in `pool` if one is given."""

    def __init__(
        self,
        directory: Path,
        entries: Mapping[str, GraphEntry],
        device: Device,
        pool: InferencePool | None,
    ) -> None:
        self._pool, self.view_names = pool, {name: entry.view for name, entry in entries.items()}
        self.graphs = {
            name: Lazy(OnnxGraph, directory / name, entry.batch, device=device)
            for name, entry in entries.items()
        }
        """The lazily loaded graphs. Calling one directly bypasses the pool."""
        self._networks = {name: self._wrap_network(graph) for name, graph in self.graphs.items()}
        devices = [self.graphs[n].value.device for n in entries if not entries[n].on_demand]
        self.device: Device = "cuda" if "cuda" in devices else "cpu"

    def add_network(self, name: str, network: Network, view_name: str | None) -> None:
        """Register a `network` composed of other graphs, whose input is the view `view_name`."""
        self._networks[name], self.view_names[name] = self._wrap_network(network), view_name

    def __contains__(self, name: str) -> bool:
        return name in self._networks

    def __getitem__(self, name: str) -> Network:
        return self._networks[name]

    def _wrap_network(self, network: Network) -> Network:
        return self._pool.wrap_network(network) if self._pool else network


def run_image_network(network: Network, *inputs: np.ndarray) -> np.ndarray:
    """Return the (n, h, w, 4) images of a decoder or generator, clipped to 0..1."""
    return network(*inputs)[0].clip(0, 1)
