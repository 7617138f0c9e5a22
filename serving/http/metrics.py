"""Record a replica's Prometheus metrics, and add the headers common to all responses."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.http.reloader import ModelReloader

METRICS_PATH = "/v1/metrics"
MODEL_VERSION_SCOPE_KEY = "eyespot.version"
"""ASGI scope key for the version of the model that handles the request."""
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cross-Origin-Resource-Policy": "same-origin"}


class ReplicaMetrics:
    """Prometheus metrics, labelled by replica so that replicas never share a series."""

    def __init__(self, reloader: ModelReloader, replica_id: str) -> None:
        self.reloader, self.replica_id = reloader, replica_id
        self._registry = registry = CollectorRegistry()
        labels = ["replica"]
        self.request_counter = Counter(
            "eyespot_requests",
            "Completed requests.",
            [*labels, "route", "status"],
            registry=registry,
        )
        self.latency_histogram = Histogram(
            "eyespot_request_seconds", "Request latency.", [*labels, "route"], registry=registry
        )
        self.ongoing_request_gauge = Gauge(
            "eyespot_ongoing_requests", "Requests in progress.", labels, registry=registry
        ).labels(replica_id)
        self.batch_size_histogram = Histogram(
            "eyespot_batch_rows",
            "Rows per batch.",
            labels,
            buckets=(1, 2, 4, 8, 16),
            registry=registry,
        ).labels(replica_id)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges that are computed at scrape time."""
        model = self.reloader.model
        for name, description, value in [
            ("eyespot_items", "Items in the collection.", len(model.collection)),
            ("eyespot_stale", "1 if a reload failed.", any(self.reloader.reload_errors.values())),
        ]:
            gauge = GaugeMetricFamily(name, description, labels=["replica", "model"])
            gauge.add_metric([self.replica_id, model.version], value)
            yield gauge

    def render_text(self) -> bytes:
        return generate_latest(self._registry)


class MetricsMiddleware:
    """Counts and times requests, and sets the security and model-version headers."""

    def __init__(self, app: ASGIApp, metrics: ReplicaMetrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        metrics, status, start_time = self.metrics, 500, time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, version = message["status"], metrics.reloader.model.version
                version = scope.get(MODEL_VERSION_SCOPE_KEY, version)
                MutableHeaders(scope=message).update(_HEADERS | {"Eyespot-Model": version})
            await send(message)

        try:
            with metrics.ongoing_request_gauge.track_inprogress():
                await self.app(scope, receive, send_with_headers)
        finally:
            # Label by route pattern, because raw paths have unbounded cardinality.
            route = getattr(scope.get("route"), "path_format", "none")
            metrics.request_counter.labels(metrics.replica_id, route, status).inc()
            elapsed = time.perf_counter() - start_time
            metrics.latency_histogram.labels(metrics.replica_id, route).observe(elapsed)
