"""Authentication and admission control."""

import asyncio
from threading import Event

import httpx
import pytest
from fastapi.testclient import TestClient

from serving.application import create_app
from serving.http import admission
from serving.http.auth import AccessPolicy
from serving.http.schemas import MAX_BODY_BYTES

JSON_HEADERS = {"content-type": "application/json"}
LOCAL_IP, REMOTE_IP = "127.0.0.1", "192.0.2.7"
TOKEN_POLICY = AccessPolicy("secret", allowed_hosts=("lab.example",))
ANONYMOUS_POLICY = AccessPolicy(allow_anonymous=True, allowed_hosts=("Lab.example",))


@pytest.mark.parametrize(
    ("policy", "client_ip", "host", "path", "token", "status"),
    [
        (AccessPolicy(), LOCAL_IP, "localhost:8000", "/v1/model", "", 200),
        (AccessPolicy(), "::ffff:127.0.0.1", "[::1]:8000", "/v1/model", "", 200),
        (AccessPolicy(), LOCAL_IP, "rebound.example", "/v1/health", "", 403),
        (AccessPolicy(), REMOTE_IP, "localhost", "/v1/model", "", 403),
        (AccessPolicy(), REMOTE_IP, "192.0.2.1", "/v1/ready", "", 200),
        (TOKEN_POLICY, REMOTE_IP, "lab.example", "/v1/health", "", 200),
        (TOKEN_POLICY, REMOTE_IP, "lab.example", "/", "", 200),
        (TOKEN_POLICY, LOCAL_IP, "localhost", "/v1/metrics", "", 401),
        (TOKEN_POLICY, REMOTE_IP, "lab.example", "/v1/model", "wrong", 401),
        (TOKEN_POLICY, REMOTE_IP, "lab.example", "/v1/model", "secret", 200),
        (TOKEN_POLICY, REMOTE_IP, "other.example", "/v1/model", "secret", 403),
        (AccessPolicy("secret"), REMOTE_IP, "lab.example", "/v1/model", "secret", 403),
        (AccessPolicy("secret"), REMOTE_IP, "192.0.2.1:8000", "/v1/model", "secret", 200),
        (ANONYMOUS_POLICY, REMOTE_IP, "192.0.2.1:8000", "/v1/model", "", 200),
        (ANONYMOUS_POLICY, REMOTE_IP, "lab.example", "/v1/model", "", 200),
        (ANONYMOUS_POLICY, REMOTE_IP, "rebound.example", "/v1/model", "", 403),
    ],
)
def test_access_policy(model, policy, client_ip, host, path, token, status):
    """No socket is opened: `client_ip` is only a field of the ASGI scope."""
    client = TestClient(create_app(model, policy), client=(client_ip, 1))
    headers = {"host": host, "authorization": f"Bearer {token}"}
    assert client.get(path, headers=headers).status_code == status


def test_oversized_body_is_rejected_with_or_without_content_length(model):
    client = TestClient(create_app(model), base_url="http://localhost")
    for content in (bytes(MAX_BODY_BYTES + 1), iter([bytes(MAX_BODY_BYTES), b" "])):
        assert client.post("/v1/encode", content=content, headers=JSON_HEADERS).status_code == 413


def create_async_client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def test_overload_returns_503_while_probes_succeed(model):
    app, release_event = create_app(model), Event()
    app.get("/slow")(lambda: release_event.wait(60))

    async def send_excess_requests():
        client = create_async_client(app)
        tasks = [
            asyncio.create_task(client.get("/slow"))
            for _ in range(admission.MAX_ACTIVE_REQUESTS + 1)
        ]
        (rejected,), pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        health = await client.get("/v1/health")
        release_event.set()
        return rejected.result(), [
            health,
            *await asyncio.gather(*pending),
            await client.get("/slow"),
        ]

    rejected, accepted = asyncio.run(send_excess_requests())
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert "overloaded" in rejected.json()["error"]
    assert {response.status_code for response in accepted} == {200}


@pytest.mark.parametrize(
    ("limit", "status"), [("UPLOAD_TIMEOUT_SECONDS", 408), ("MAX_BUFFERED_BYTES", 503)]
)
def test_upload_timeout_and_buffer_limit(model, monkeypatch, limit, status):
    async def stream_stalled_body():
        yield b"{"
        await asyncio.sleep(60)

    monkeypatch.setattr(admission, limit, 0)
    request = create_async_client(create_app(model)).post(
        "/v1/encode", content=stream_stalled_body(), headers=JSON_HEADERS
    )
    assert asyncio.run(request).status_code == status


def test_stalled_uploads_do_not_count_as_active_requests(model):
    async def send_during_stalled_uploads():
        client, upload_started = create_async_client(create_app(model)), asyncio.Semaphore(0)

        async def stream_stalled_body():
            yield b"{"
            upload_started.release()
            await asyncio.sleep(60)

        tasks = [
            asyncio.create_task(
                client.post("/v1/encode", content=stream_stalled_body(), headers=JSON_HEADERS)
            )
            for _ in range(admission.MAX_ACTIVE_REQUESTS + 2)
        ]
        async with asyncio.timeout(30):
            for _ in tasks:
                await upload_started.acquire()
        return await client.post("/v1/generate", json={"count": 1})

    assert asyncio.run(send_during_stalled_uploads()).status_code == 200


def test_generation_is_limited_by_pixel_count(model, monkeypatch):
    monkeypatch.setattr(
        "serving.http.pixel_limiter.MAX_GENERATED_PIXELS", 4 * model.generate(1)[..., 0].size
    )
    client = TestClient(app := create_app(model), base_url="http://localhost")

    def get_generate_status(count):
        return client.post("/v1/generate", json={"count": count}).status_code

    with app.state.pixel_limiter.reserve_pixels(model, 3):
        status_codes = [get_generate_status(1), get_generate_status(2), get_generate_status(5)]
        assert status_codes == [200, 503, 422]
    assert get_generate_status(4) == 200
