"""Register a model directory in MLflow as a pyfunc model with a signature."""

import re
import tempfile
import warnings
from importlib import resources
from importlib.metadata import version
from pathlib import Path

from catalog.runtime.atomic import PARTIAL_PREFIX
from catalog.runtime.errors import UserError, get_first_line
from catalog.runtime.progress import Progress
from catalog.version import VERSION
from cluster.tracking.events import RunTracker

ARTIFACT_PATH, MODEL_FINGERPRINT_TAG = "pyfunc", "eyespot.model"
BUNDLED_PACKAGES = ("serving", "studies", "index", "catalog")
"""Stored with the model, so that a deployment needs only PIP_REQUIREMENTS."""
PIP_REQUIREMENTS = (
    *("chardet", "filelock", "numpy", "pandas", "psutil", "pyarrow"),
    *("pydantic", "python-calamine", "pyvips", "pyvips-binary", "safetensors", "scikit-learn"),
    *("scipy", "scikit-image", "pillow", "braceexpand", "fsspec", "tokenizers"),
    *("imagecodecs", "pi-heif", "rawpy", "simplejpeg", "tifffile"),
)


def parse_registry_name(registry_name: str) -> tuple[str, str | None]:
    """Split NAME or NAME@ALIAS into (name, alias or None). Raise UserError if it is invalid."""
    match = re.fullmatch(r"(\w[\w.-]{0,199})(?:@([A-Za-z0-9_-]{1,200}))?", registry_name)
    if not match or re.fullmatch(r"latest|v\d+", match[2] or "", re.IGNORECASE):
        raise UserError(
            "--register must be NAME or NAME@ALIAS, using letters, digits, _ and -, not "
            f"{registry_name!r}. MLflow reserves the aliases `latest`, `v1`, `v2`…"
        )
    return match[1], match[2]


def register_model(
    model_directory: Path, registry_name: str, tracker: RunTracker, progress: Progress
) -> None:
    """Register `model_directory` as NAME or NAME@ALIAS. Raise UserError if MLflow fails.

    If an identical model is already registered under that name, its version is reused.
    """
    from cluster.tracking.runs import FLUSH_TIMEOUT_SECONDS

    name, alias = parse_registry_name(registry_name)
    assert tracker.queue
    client = tracker.queue.client
    try:
        if (
            not tracker.queue.flush_events(FLUSH_TIMEOUT_SECONDS)
            and tracker.key not in tracker.queue.run_ids
        ):
            raise ConnectionError("it has not recorded this fit's run.")
        model_version = _get_or_create_version(model_directory, name, tracker)
        if alias:
            client.set_registered_model_alias(name, alias, model_version)
    except Exception as error:  # Each artifact plug-in raises its own exception types.
        raise UserError(
            f"The model is complete in {model_directory}, but MLflow did not register it: "
            f"{get_first_line(error)}\n"
            "Fix that and repeat the command. Completed stages are reused."
        ) from None
    alias_text = f" and models:/{registry_name}" if alias else ""
    progress.log_message(f"Registered as models:/{name}/{model_version}{alias_text}.")
    if client.tracking_uri.startswith("sqlite"):
        progress.log_message(f"To load it, set MLFLOW_TRACKING_URI={client.tracking_uri}")


def _get_or_create_version(directory: Path, name: str, tracker: RunTracker) -> str:
    """Return the version of `name` with these contents, uploading a new one if there is none."""
    from mlflow.exceptions import MlflowException

    from catalog.runtime.fingerprints import compute_fingerprint
    from serving.collection.manifest import compute_checksums

    assert tracker.queue
    client, run_id = tracker.queue.client, tracker.queue.run_ids[tracker.key]
    fingerprint = compute_fingerprint(
        [entry for entry in compute_checksums(directory).items() if ".lock" not in entry[0]]
    )
    if existing := client.search_model_versions(
        f"name = '{name}' and tags.`{MODEL_FINGERPRINT_TAG}` = '{fingerprint}'"
    ):
        return str(existing[0].version)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=directory.parent) as temp_directory:
        with warnings.catch_warnings(action="ignore"):  # MLflow warns of no input example.
            _save_pyfunc(directory, Path(temp_directory, ARTIFACT_PATH))
        client.log_artifacts(run_id, str(Path(temp_directory, ARTIFACT_PATH)), ARTIFACT_PATH)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"{client.get_run(run_id).info.artifact_uri}/{ARTIFACT_PATH}"
    tags = {MODEL_FINGERPRINT_TAG: fingerprint, "eyespot.version": VERSION}
    return str(client.create_model_version(name, source, run_id, tags).version)


def _save_pyfunc(directory: Path, output_path: Path) -> None:
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    from serving.model.model import Model
    from serving.pyfunc import IMAGE_COLUMN, PyfuncPredictor

    outputs = [
        ColSpec("float", name) for name in PyfuncPredictor(Model(directory, device="cpu")).columns
    ]
    pyfunc.save_model(
        output_path,
        loader_module="serving.pyfunc",
        data_path=str(directory),
        code_paths=[str(resources.files(name)) for name in BUNDLED_PACKAGES],
        signature=ModelSignature(
            Schema([ColSpec("binary", IMAGE_COLUMN)]), Schema(outputs) if outputs else None
        ),
        pip_requirements=[
            *(f"{name}=={version(name)}" for name in PIP_REQUIREMENTS),
            *("onnxruntime", "faiss-cpu"),
        ],
    )
