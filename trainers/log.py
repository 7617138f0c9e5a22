"""Read and write a training loop's progress files, without importing torch."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from catalog.runtime.atomic import write_atomically, write_text


@dataclass(frozen=True)
class TrainingLog:
    """The directory that holds one job's checkpoint, metrics and sample image."""

    directory: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    @property
    def samples_path(self) -> Path:
        """The path of the latest sample image, (h, w, 3) uint8."""
        return self.directory / "samples.npy"

    @property
    def curves_path(self) -> Path:
        return self.directory / "curves.jsonl"

    def read_entries(self) -> list[dict[str, float]]:
        """Return each logged step's metrics and its "step". Skip an incomplete last line."""
        text = self.curves_path.read_text() if self.curves_path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def append_entry(self, step: int, metrics: dict[str, float]) -> None:
        with self.curves_path.open("a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")

    def truncate_after(self, step: int) -> None:
        """Delete the entries after `step`, because those steps will be trained again."""
        entries = [entry for entry in self.read_entries() if entry["step"] <= step]
        write_text(self.curves_path, "".join(json.dumps(entry) + "\n" for entry in entries))

    def rewind_to_checkpoint(self) -> int:
        """Delete the entries after the last checkpoint, and return its step, or 0 if none.

        Only entries that were written with a checkpoint have the key "retries".
        """
        entries = self.read_entries() if self.checkpoint_path.exists() else []
        step = max((int(entry["step"]) for entry in entries if "retries" in entry), default=0)
        self.truncate_after(step)
        return step

    def write_samples(self, image: np.ndarray) -> None:
        with write_atomically(self.samples_path) as temporary_path:
            np.save(temporary_path, image)
