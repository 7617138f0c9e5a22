"""Assemble the FastAPI application: middleware, status routes and all routers."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from catalog.images.formats.base import MAX_PIXELS
from serving.explorer import routes as explorer
from serving.http import inference_routes, item_routes, schemas, write_routes
from serving.http.admission import AdmissionMiddleware
from serving.http.auth import HEALTH_PATH, READY_PATH, AccessMiddleware, AccessPolicy
from serving.http.dependencies import LoadedModel, RefreshedModel
from serving.http.errors import register_error_handlers
from serving.http.metrics import METRICS_PATH, MetricsMiddleware, ReplicaMetrics
from serving.http.pixel_limiter import MAX_GENERATED_PIXELS, PixelLimiter
from serving.http.reloader import ModelReloader
from serving.http.write_queue import WriteQueue
from serving.model.model import Model

LIMITS = {
    "body": schemas.MAX_BODY_BYTES,
    "pixels": MAX_PIXELS,
    "request_pixels": schemas.MAX_REQUEST_PIXELS,
    "images": schemas.MAX_IMAGES,
    "k": schemas.MAX_K,
    "depth": schemas.MAX_SEARCH_DEPTH,
    "drawn_pixels": MAX_GENERATED_PIXELS,
}


def create_app(model: Model, token: str | AccessPolicy = "", replica_id: str = "") -> FastAPI:
    """Return an application that serves `model`, which `app.state.reloader` then holds.

    `token` is a read-only bearer token or a full access policy. `replica_id` labels the metrics.
    """
    app = FastAPI(
        title="Eyespot",
        version="1",
        # FastAPI's documentation pages load scripts from another host.
        docs=None,
        responses={status: {"model": schemas.ErrorResponse} for status in ("4XX", "503")},
    )
    app.state.reloader = reloader = ModelReloader(model)
    app.state.write_queue, app.state.pixel_limiter = WriteQueue(reloader), PixelLimiter()
    app.state.access = access = AccessPolicy(token) if isinstance(token, str) else token
    metrics = ReplicaMetrics(reloader, replica_id)
    if model.pool:
        model.pool.on_batch = metrics.batch_size_histogram.observe
    # The middleware that is added last runs first.
    app.add_middleware(AdmissionMiddleware)
    app.add_middleware(AccessMiddleware, access=access)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    register_error_handlers(app)

    @app.get(HEALTH_PATH)
    async def get_health(model: LoadedModel) -> schemas.HealthResponse:
        """Report liveness."""
        return schemas.HealthResponse(model=model.version, status="ok")

    @app.get(READY_PATH)
    async def get_readiness(model: LoadedModel) -> schemas.HealthResponse:
        """Report readiness. A replica accepts no request until its warm-up has passed."""
        return schemas.HealthResponse(model=model.version, status="ready")

    @app.get(
        METRICS_PATH, response_class=Response, responses={200: {"content": {"text/plain": {}}}}
    )
    async def get_metrics() -> Response:
        """Return metrics in the Prometheus text format."""
        return Response(metrics.render_text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/model")
    def get_model_info(model: RefreshedModel) -> schemas.ModelInfoResponse:
        """Return the model's labels, search spaces, capabilities and limits."""
        warnings = *reloader.reload_errors.values(), model.collection_location.mismatch_warning
        return schemas.ModelInfoResponse(
            model=model.version,
            labels=model.labels,
            label_columns=list(model.manifest.columns),
            columns=[*model.collection.column_types],
            spaces=model.spaces,
            items=len(model.collection),
            collection=model.collection.version,
            picture=model.manifest.preparation.ladder_frame,
            can_generate=model.manifest.generator is not None,
            can_segment=bool(model.preprocessor.segmenter or model.preprocessor.registrar),
            recolouring_notice=model.recolouring_notice,
            can_write=bool(access.write_token) and model.collection_location.is_writable,
            reads_words=model.inference.text_encoder is not None,
            device=model.device,
            limits=LIMITS,
            warnings=[*filter(None, warnings)],
        )

    app.include_router(inference_routes.router)
    app.include_router(item_routes.router)
    app.include_router(write_routes.router)
    app.include_router(explorer.create_router())
    return app
