"""Start a server in a subprocess and load-test its /v1/classify route."""

import asyncio
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

_HEADERS = {"content-type": "multipart/form-data; boundary=eyespot-benchmark"}
_MULTIPART_PREFIX = (
    b"--eyespot-benchmark\r\n"
    b'Content-Disposition: form-data; name="images"; filename="image"\r\n\r\n'
)
_MULTIPART_SUFFIX = b"\r\n--eyespot-benchmark--\r\n"


class ServerProcess(NamedTuple):
    url: str
    process: psutil.Process

    def list_replicas(self) -> list[psutil.Process]:
        """Return the server's Ray Serve replica processes."""
        replicas = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if "ServeReplica" in "".join(child.cmdline()):
                    replicas.append(child)
        return replicas


class TimedResponse(NamedTuple):
    status: int
    """The HTTP status code, or 0 if the connection failed."""
    seconds: float


@contextmanager
def start_server(arguments: Sequence[object]) -> Iterator[ServerProcess]:
    """Run Python with `arguments` until the context exits.

    The first line that the process prints must be `Serving at URL`.
    """
    command = [sys.executable, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield ServerProcess(process.stdout.readline().split()[2].rstrip(","), process)
        finally:
            process.terminate()


def build_serve_arguments(run_directory: Path, *flags: object) -> list[object]:
    """Return the Python arguments of `eyespot serve` on the CPU and a free port."""
    return ["-m", "eyespot", "serve", run_directory, "--port", 0, "--device", "cpu", *flags]


def read_images(directory: Path, max_count: int = 400) -> list[bytes]:
    return [path.read_bytes() for path in sorted(directory.iterdir())[:max_count]]


async def _post_image(session: aiohttp.ClientSession, image: bytes) -> TimedResponse:
    start_time, body = time.perf_counter(), _MULTIPART_PREFIX + image + _MULTIPART_SUFFIX
    try:
        async with session.post("/v1/classify", data=body, headers=_HEADERS) as response:
            await response.read()
            return TimedResponse(response.status, time.perf_counter() - start_time)
    except aiohttp.ClientError:
        return TimedResponse(0, time.perf_counter() - start_time)


def _create_session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))


async def run_closed_loop_load(
    url: str, images: list[bytes], client_count: int, duration_seconds: float
) -> tuple[list[TimedResponse], float]:
    """Run `client_count` clients, each of which awaits a response before its next request.

    Return the responses and the number of successful requests per second.
    """
    responses, image_cycle, start_time = [], itertools.cycle(images), time.perf_counter()

    async def run_client(session: aiohttp.ClientSession) -> None:
        while time.perf_counter() < start_time + duration_seconds:
            responses.append(await _post_image(session, next(image_cycle)))

    async with _create_session(url) as session:
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
    elapsed_seconds = time.perf_counter() - start_time
    return responses, sum(response.status == 200 for response in responses) / elapsed_seconds


async def run_open_loop_load(
    url: str, images: list[bytes], requests_per_second: float, duration_seconds: float
) -> list[TimedResponse]:
    """Send requests at a fixed rate, without waiting for earlier responses."""
    tasks, start_time = [], time.perf_counter()
    async with _create_session(url) as session:
        for index in range(round(requests_per_second * duration_seconds)):
            await asyncio.sleep(start_time + index / requests_per_second - time.perf_counter())
            tasks.append(asyncio.create_task(_post_image(session, images[index % len(images)])))
        return await asyncio.gather(*tasks)


def compute_latency_percentiles(
    responses: list[TimedResponse], status: int = 200
) -> dict[str, float]:
    """Return the p50 and p99 latency of the responses with `status`, or NaN if there are none."""
    latencies = [response.seconds for response in responses if response.status == status]
    return {f"p{rank}_ms": 1000 * np.percentile(latencies or [np.nan], rank) for rank in (50, 99)}
