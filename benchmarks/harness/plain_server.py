"""The baseline server of speed/throughput.py: FastAPI, Pillow and eager torch.

    python -m benchmarks.harness.plain_server RUN THREADS

It serves the weights of the model in RUN.
"""

import socket
import sys
from pathlib import Path

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI, UploadFile
from PIL import Image
from threadpoolctl import threadpool_limits

from catalog.preprocessing.views import BACKBONE_VIEW
from index.templates import Templates
from serving.collection.manifest import verify_manifest
from serving.model.manifest import TEMPLATES_FILE, ModelManifest, find_model_directory
from trainers.backbones.interface import PooledBackbone
from trainers.backbones.registry import find_backbone


def main() -> None:
    directory = find_model_directory(Path(sys.argv[1]))
    manifest = verify_manifest(directory, ModelManifest)
    templates = Templates.load(directory / TEMPLATES_FILE)
    labels = [label for column in manifest.columns for label in column.labels]
    network = PooledBackbone(find_backbone(manifest.backbone, "backbone.name").load_network())
    size, app = manifest.preparation.views[BACKBONE_VIEW].frame[::-1], FastAPI()
    torch.set_num_threads(int(sys.argv[2]))
    # Busy-waiting BLAS threads would compete with torch's threads.
    threadpool_limits(1, "blas")

    @app.post("/v1/classify")
    def classify_images(images: list[UploadFile]) -> dict:
        pixels = np.stack([Image.open(image.file).convert("RGB").resize(size) for image in images])
        with torch.inference_mode():
            features = network(torch.from_numpy(pixels))[0].numpy()
        scores = templates.compute_probabilities(features, manifest.columns)
        return {"labels": labels, "probabilities": scores.tolist()}

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    main()
