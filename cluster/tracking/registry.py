"""Resolve `models:/` URIs through the MLflow registry, caching each version's directory."""

import logging
import os
import re
import tempfile
from pathlib import Path

from filelock import FileLock

from catalog.runtime.atomic import PARTIAL_PREFIX
from catalog.runtime.cache import get_cache_directory
from catalog.runtime.errors import UserError, get_first_line
from catalog.runtime.fingerprints import compute_fingerprint
from serving.collection.manifest import MANIFEST_FILE
from serving.model.manifest import format_model_uri, is_registry_uri

MODEL_DATA_PATH = "data/model"
"""The path of the model directory within an MLflow pyfunc model."""


def resolve_model_path(model_location: str | Path) -> Path:
    """Return the local directory of a models:/ URI, downloading it once per version.

    Any other `model_location` is returned as a Path. Raise UserError if the URI is malformed,
    cannot be fetched, or does not name an Eyespot model.
    """
    if not is_registry_uri(model_location):
        return Path(model_location)
    model_location = format_model_uri(model_location)
    if not (match := re.fullmatch(r"models:/+([^/@]+)(?:@([\w-]+)|/(\d+|latest))", model_location)):
        raise UserError(
            f"Invalid model URI {model_location}. Use models:/NAME@ALIAS or models:/NAME/1."
        )
    name, alias, number = match.groups()
    uri = _get_registry_uri()

    from mlflow import MlflowClient
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    silence_mlflow_logs()
    try:
        client = MlflowClient(uri)
        if alias or number == "latest":
            version = client.get_model_version_by_alias(name, alias or number)
        else:
            version = client.get_model_version(name, number)
        key = compute_fingerprint(uri, name, str(version.version), version.creation_timestamp)
        directory = get_cache_directory() / "models" / key
        with (
            FileLock(directory.with_suffix(".lock")),
            tempfile.TemporaryDirectory(dir=directory.parent, prefix=PARTIAL_PREFIX) as temp_dir,
        ):
            if not directory.exists():
                source = client.get_model_version_download_uri(name, version.version)
                model_root = Path(download_artifacts(source, dst_path=temp_dir, tracking_uri=uri))
                if not (model_root / MODEL_DATA_PATH / MANIFEST_FILE).exists():
                    raise UserError(
                        f"{model_location} was not registered by `eyespot fit --register`."
                    )
                (model_root / MODEL_DATA_PATH).rename(directory)
    except MlflowException as error:
        raise UserError(
            f"Cannot open {model_location}: {get_first_line(error)}\n"
            "Check the name and MLFLOW_TRACKING_URI."
        ) from None
    return directory


def _get_registry_uri() -> str:
    """Return MLFLOW_TRACKING_URI, or else the URI of ./mlflow.db. Raise UserError if absent."""
    uri, database_path = os.environ.get("MLFLOW_TRACKING_URI"), Path("mlflow.db").absolute()
    if not (uri or database_path.exists()):
        raise UserError(
            "A models:/ URI requires a registry. Set MLFLOW_TRACKING_URI to your server, or to "
            "sqlite:///RUNS/mlflow.db for the database beside a run."
        )
    return uri or build_sqlite_uri(database_path)


def build_sqlite_uri(path: Path) -> str:
    """Return the SQLite URI of `path`, escaping % and ?, which SQLAlchemy treats as URI syntax."""
    return "sqlite:///" + path.as_posix().replace("%", "%25").replace("?", "%3F")


def silence_mlflow_logs() -> None:
    for name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # This logger prints the traceback of every error that is then raised anyway.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
