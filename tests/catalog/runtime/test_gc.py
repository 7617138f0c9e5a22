"""Skipping the garbage collection at exit."""

import subprocess
import sys

import pytest


def test_exit_prints_no_leak_warnings_after_importing_triton():
    pytest.importorskip("triton", reason="Only torch's Linux build installs Triton.")
    program = "import triton; from catalog.runtime import gc; gc.reduce_gc_frequency()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
