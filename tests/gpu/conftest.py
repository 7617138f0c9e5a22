"""Fixtures for tests that compare a device with the CPU.

`make test-gpu` names the GPU, and fails without one. In an ordinary run the device is the CPU
itself and the slow tests are skipped, which keeps the checks themselves in working order.

`make test-gpu` sets EYESPOT_TEST_DEVICE and fails without a GPU. Otherwise the device is the CPU
and the slow tests are skipped, so that the test code is still exercised.
"""

import os

import pytest

from benchmarks.harness.procedural import get_skip_reason
from trainers.worker import Worker

TEST_DEVICE = os.environ.get("EYESPOT_TEST_DEVICE")


@pytest.fixture(scope="session", autouse=True)
def device():
    return Worker.for_current_process("fp32", TEST_DEVICE or "cpu").device.type


@pytest.fixture(scope="session")
def slow_test():
    if not TEST_DEVICE:
        pytest.skip("Slow test: run it with `make test-gpu`.")


@pytest.fixture(scope="session")
def require_module(device):
    def skip_if_unavailable(module):
        if reason := get_skip_reason(module, device):
            pytest.skip(f"{reason}.")

    return skip_if_unavailable
