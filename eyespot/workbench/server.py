"""Serve one project's workbench on the loopback interface."""

import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import uvicorn

from catalog.runtime.errors import UserError
from catalog.runtime.output_lock import lock_output_directory
from catalog.segmentation.interactive import PatchFeatureFunction
from catalog.sources.directory import OUTPUT_MARKER
from cluster.presets.loader import load_run_config
from eyespot.workbench.project import WORK_DIRECTORY, Project
from eyespot.workbench.routes import create_workbench_app
from eyespot.workbench.session import Session
from serving.http.sockets import open_listening_socket

HOST = "127.0.0.1"


@contextmanager
def serve_workbench(directory: Path, port: int, settings: Mapping[str, object]) -> Iterator[str]:
    """Yield the workbench's URL, including its token. On exit, stop any running job.

    Raise UserError if `directory` is missing, is an output directory or is already open.
    """
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Pass the directory of photographs.")
    if (directory / OUTPUT_MARKER).exists():
        raise UserError(f"{directory} contains results, not photographs. Use `eyespot serve`.")
    config, directory = load_run_config("quick", None, settings), directory.resolve()
    project = Project(directory, tuple(f"{key}={value}" for key, value in settings.items()))
    if project.work_directory.is_symlink() or (
        project.work_directory.exists() and not (project.work_directory / OUTPUT_MARKER).exists()
    ):
        raise UserError(f"{project.work_directory} was not created by Eyespot. Rename it.")

    @cache
    def load_feature_extractor() -> PatchFeatureFunction:
        from trainers.segment.patch_features import SegmenterPatchEncoder

        return SegmenterPatchEncoder(config.segment)

    lock_message = f"{directory} is already open. Use that page, or stop its command with Ctrl-C."
    token = secrets.token_urlsafe(24)
    with (
        open_listening_socket(HOST, port) as socket,
        lock_output_directory(directory / WORK_DIRECTORY, OUTPUT_MARKER, "open", lock_message),
    ):
        project.load_options()
        with closing(Session(project, load_feature_extractor)) as session:
            server = uvicorn.Server(
                uvicorn.Config(
                    create_workbench_app(session, token),
                    log_level="error",
                    lifespan="off",
                    ws="none",
                    proxy_headers=False,
                    timeout_graceful_shutdown=2,
                )
            )
            thread = threading.Thread(target=server.run, args=([socket],))
            thread.start()
            try:
                yield f"http://{HOST}:{socket.getsockname()[1]}/{token}/"
            finally:
                server.should_exit = True
                thread.join()
