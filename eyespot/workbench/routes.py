"""The workbench's FastAPI application and HTTP routes."""

import os
from base64 import b64encode
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field
from starlette.types import ASGIApp

from catalog.images.codec import Photo, encode_image
from catalog.images.pixels import composite_uint8_on_white
from catalog.preprocessing.dataset import MASK_CONTACT_SHEET_FILE
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import get_file_signature
from catalog.segmentation.interactive import Stroke
from catalog.segmentation.previews import render_mask_overlay
from eyespot.jobs.landmark_csv import read_landmark_csv
from eyespot.workbench import annotations, results
from eyespot.workbench.auth import TokenMiddleware
from eyespot.workbench.colour_sampler import sample_colour
from eyespot.workbench.command_lines import COMMAND_BUILDERS
from eyespot.workbench.project import LANDMARKS_FILE, RUN_DIRECTORY, SUFFIXES_BY_KIND
from eyespot.workbench.session import Session
from serving.http.auth import AccessMiddleware, AccessPolicy
from serving.http.errors import register_error_handlers
from serving.http.static_files import create_page_router
from serving.model.manifest import MANIFEST_FILE

MAX_IMAGE_SIDE, ROWS_PER_PAGE = 8192, 20
SANDBOX_POLICY = "sandbox allow-scripts allow-modals allow-downloads; frame-ancestors 'none'"
"""Reports contain user text, so they are sandboxed from the workbench's origin."""
UnitFraction = Annotated[float, Field(ge=0, le=1)]
PixelCoordinate = Annotated[float, Query(ge=0, le=1e6)]
router = APIRouter()


def create_workbench_app(session: Session, token: str) -> ASGIApp:
    """Return the ASGI application for `session`, served under /`token`/."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.session = session
    register_error_handlers(app)
    app.include_router(create_page_router(Path(__file__).with_name("static")))
    app.include_router(router)
    return AccessMiddleware(TokenMiddleware(app, token), AccessPolicy())


def _get_session(request: Request) -> Session:
    return request.app.state.session


SessionDependency = Annotated[Session, Depends(_get_session)]


@router.get("/api/study")
def describe_project(session: SessionDependency) -> dict[str, Any]:
    """Return the project's options, files and job states. Most POST routes return this too."""
    project, sheet_path = session.project, f"{RUN_DIRECTORY}/pack/{MASK_CONTACT_SHEET_FILE}"
    return {
        "folder": str(project.directory).encode("utf-8", "replace").decode(),
        "choices": project.options,
        "subfolders": project.list_subdirectories(),
        "offered": {kind: project.list_input_files(kind) for kind in SUFFIXES_BY_KIND},
        "model": project.model_directory
        and str(get_file_signature(project.model_directory / MANIFEST_FILE)),
        "atlas": project.atlas_image_path
        and project.atlas_image_path.relative_to(project.work_directory).as_posix(),
        "cutouts": project.resolve_work_path(sheet_path).exists() and sheet_path,
        "jobs": {name: session.job_runner.get_status(name) for name in COMMAND_BUILDERS},
    }


@router.post("/api/choices")
def update_options(
    session: SessionDependency, changes: Annotated[dict[str, Any], Body()]
) -> dict[str, Any]:
    if photograph := changes.get("photograph"):
        session.get_inspection().get_photo_size(str(photograph))
    session.project.update_options(changes)
    return describe_project(session)


@router.post("/api/given/{kind}")
async def upload_file(
    session: SessionDependency, kind: Literal["table", "tree"], name: str, request: Request
) -> dict:
    session.project.save_upload(kind, name, await request.body())
    session.get_inspection(restart=kind == "table")
    return describe_project(session)


@router.post("/api/start/{name}")
def start_job(session: SessionDependency, name: str) -> dict[str, Any]:
    if name not in COMMAND_BUILDERS:
        raise HTTPException(404, "Unknown job name.")
    session.job_runner.start_job(name)
    return describe_project(session)


@router.post("/api/stop")
def stop_job(session: SessionDependency) -> dict[str, Any]:
    session.job_runner.stop_job()
    return describe_project(session)


@router.get("/api/survey")
def get_inspection_status(session: SessionDependency) -> dict[str, Any]:
    """Return the inspection's summary, or its progress if it is still running."""
    task = session.get_inspection()
    return (
        task.build_summary()
        if task.is_done
        else {"done": task.completed_count, "total": task.total_count}
    )


@router.post("/api/survey")
def restart_inspection(session: SessionDependency) -> dict[str, Any]:
    session.get_inspection(restart=True)
    return describe_project(session)


@router.get("/api/rows")
def get_table_rows(
    session: SessionDependency, start: Annotated[int, Query(ge=0, le=2**31)] = 0
) -> list[list[Any]]:
    return session.get_inspection().get_rows(start, ROWS_PER_PAGE)


@router.get("/api/photograph")
def get_photo(
    session: SessionDependency,
    file: str,
    side: Annotated[int, Query(ge=16, le=MAX_IMAGE_SIDE)] = MAX_IMAGE_SIDE,
) -> Response:
    """Return the project's photograph `file` as a JPEG of at most `side` pixels per side."""
    session.get_inspection().get_photo_size(file)
    photo = Photo.from_path(session.project.image_directory / file)
    return Response(
        encode_image(composite_uint8_on_white(photo.decode_rgba(side)), ".jpg[Q=95]"),
        media_type="image/jpeg",
    )


@router.get("/api/colour")
def get_colour(
    session: SessionDependency, file: str, x: PixelCoordinate, y: PixelCoordinate
) -> str:
    """Return the corrected #rrggbb colour at pixel (`x`, `y`) of `file`."""
    session.get_inspection().get_photo_size(file)
    if not (model_directory := session.project.model_directory):
        raise UserError("Fit a model first, because it determines the colour correction.")
    return sample_colour(model_directory, session.project.image_directory / file, x, y)


class _StrokeRequest(BaseModel):
    is_specimen: bool
    points: list[tuple[UnitFraction, UnitFraction]] = Field(min_length=1, max_length=5000)
    width: UnitFraction


class MaskEditRequest(BaseModel):
    file: str
    strokes: list[_StrokeRequest] = Field([], max_length=200)


@router.post("/api/cutouts")
def list_masks(
    session: SessionDependency, visible_files: Annotated[list[str], Body(max_length=1000)]
) -> dict[str, Any]:
    """Prioritise `visible_files`, and return the mask editor's status."""
    editor = session.mask_editor
    editor.visible_files = visible_files
    return editor.get_status()


@router.get("/api/cutout")
def get_mask_preview(session: SessionDependency, file: str) -> Response:
    return Response(session.mask_editor.render_preview(file), media_type="image/jpeg")


@router.post("/api/cutout/try")
def preview_strokes(session: SessionDependency, body: MaskEditRequest) -> dict[str, str]:
    """Return the mask after the strokes, as a base64 PNG to overlay on the photograph."""
    mask = session.mask_editor.apply_strokes(
        body.file, [Stroke(**dict(stroke)) for stroke in body.strokes]
    )
    return {"veil": b64encode(encode_image(render_mask_overlay(mask))).decode()}


@router.post("/api/cutout/save")
def save_mask(session: SessionDependency, body: MaskEditRequest) -> dict[str, Any]:
    """Save the mask that was last previewed."""
    session.mask_editor.save_mask(body.file)
    return describe_project(session)


@router.post("/api/cutout/forget")
def delete_mask(session: SessionDependency, body: MaskEditRequest) -> dict[str, Any]:
    session.mask_editor.delete_mask(body.file)
    return describe_project(session)


@router.get("/api/drawn")
def get_annotations(session: SessionDependency) -> dict[str, Any]:
    has_changed = annotations.has_atlas_changed(session.project)
    return dict(annotations.read_annotations(session.project)) | {
        "is_on_another_atlas": has_changed
    }


@router.post("/api/drawn")
def update_annotations(
    session: SessionDependency, changes: annotations.ProjectAnnotations
) -> dict[str, Any]:
    annotations.write_annotations(session.project, changes, session.get_inspection().get_photo_size)
    return describe_project(session)


@router.get("/api/landmarks")
def get_landmarks(session: SessionDependency, file: str) -> list[tuple[float, float]]:
    return read_landmark_csv(session.project.resolve_work_path(LANDMARKS_FILE), file)


@router.get("/api/results")
def list_results(session: SessionDependency) -> dict[str, Any]:
    return results.list_output_files(session.project, session.job_runner)


@router.get("/api/archive")
def download_archive(session: SessionDependency, folder: str) -> Response:
    results.require_current_output(session.job_runner, folder)
    return Response(
        results.create_zip_archive(session.project, folder), media_type="application/zip"
    )


@router.get("/files/{name:path}")
def download_file(session: SessionDependency, name: str) -> Response:
    """Return a file from the project's work directory."""
    if len(name) > 500 or not os.path.isfile(path := session.project.resolve_work_path(name)):  # noqa: PTH113
        raise HTTPException(404, "File not found in the project.")
    results.require_current_output(session.job_runner, name)
    return FileResponse(
        path, headers={"Content-Security-Policy": SANDBOX_POLICY, "Cache-Control": "no-cache"}
    )
