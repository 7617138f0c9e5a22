"""FastAPI dependencies that provide a route with the served model."""

from typing import Annotated

from fastapi import Depends, Request

from serving.http.metrics import MODEL_VERSION_SCOPE_KEY
from serving.model.model import Model


async def _get_loaded_model(request: Request) -> Model:
    return _record_model_version(request, request.app.state.reloader.model)


def _get_refreshed_model(request: Request) -> Model:
    return _record_model_version(request, request.app.state.reloader.get_current_model())


def _record_model_version(request: Request, model: Model) -> Model:
    request.scope[MODEL_VERSION_SCOPE_KEY] = model.version
    return model


LoadedModel = Annotated[Model, Depends(_get_loaded_model)]
"""For routes that do not read the collection, and so need not wait for it to reload."""
RefreshedModel = Annotated[Model, Depends(_get_refreshed_model)]
