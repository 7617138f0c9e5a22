"""Convert exceptions to JSON error responses."""

import json

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from catalog.runtime.errors import (
    ConflictError,
    NotFoundError,
    UnavailableError,
    UserError,
    is_disk_full,
)

MAX_MESSAGE_LENGTH = 2000
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def make_error_response(status_code: int, message: str) -> Response:
    """Return a JSON error, in ASCII because `message` may quote invalid Unicode from a client."""
    body = json.dumps({"error": message[:MAX_MESSAGE_LENGTH]})
    return Response(body, status_code, _HEADERS.get(status_code), "application/json")


def register_error_handlers(app: FastAPI) -> None:
    for error_type in (UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _handle_error)
    for validation_error_type in (ValidationError, RequestValidationError):
        app.exception_handler(validation_error_type)(_handle_validation_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = make_error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, UserError):
        return make_error_response(_get_status_code(error, request), str(error))
    if is_disk_full(error):
        return make_error_response(507, "The server's disk is full.")
    if isinstance(error, ClientDisconnect):
        return make_error_response(400, "The client disconnected during the upload.")
    return make_error_response(
        500, f"The server failed with {type(error).__name__}. Its log has the details."
    )


def _get_status_code(error: UserError, request: Request) -> int:
    """Return the HTTP status of `error`. An unknown id is 404 only if it is in the URL path."""
    if isinstance(error, NotFoundError) and "id" in request.path_params:
        return 404
    if isinstance(error, ConflictError):
        return 409
    return 503 if isinstance(error, UnavailableError) else 422


async def _handle_validation_error(request: Request, error: ValidationError) -> Response:
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"])) or "body"
    return make_error_response(422, f"{location}: {first_error['msg']}.")
