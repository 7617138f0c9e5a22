"""Atomic renames under Windows' restrictions on open files."""

import sys
from pathlib import Path

import numpy as np
import pytest

from catalog.runtime import atomic
from catalog.runtime.file_bytes import read_file_buffer


@pytest.mark.skipif(
    "portability_hooks" not in sys.modules, reason="Requires the hooks of `make test`."
)
def test_portability_hook_rejects_rename_only_while_file_is_mapped(tmp_path):
    (directory := tmp_path / "a").mkdir()
    (directory / "file").write_bytes(b"bytes")
    buffer, mapped = read_file_buffer(directory / "file"), np.memmap(directory / "file", mode="r")
    with pytest.raises(AssertionError, match="Windows would reject"):
        atomic.rename_with_retry(directory, tmp_path / "b")
    del mapped
    atomic.rename_with_retry(directory, tmp_path / "b")
    assert buffer.to_pybytes() == b"bytes"


def test_rename_retries_after_permission_error(tmp_path, monkeypatch):
    pending_errors, original_replace = [PermissionError()] * 2, Path.replace

    def replace_or_raise(path, target):
        if pending_errors:
            raise pending_errors.pop()
        original_replace(path, target)

    monkeypatch.setattr(atomic, "RENAME_TIMEOUT_SECONDS", 5)
    monkeypatch.setattr(Path, "replace", replace_or_raise)
    atomic.write_text(tmp_path / "a", "content")
    assert (tmp_path / "a").read_text() == "content"
