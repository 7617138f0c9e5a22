"""Copy the run directories of earlier releases in tests/format, and record a fit's messages."""

import os
import shutil
from pathlib import Path

from catalog.runtime.progress import NullProgress

FORMAT_1, FORMAT_2 = (Path(__file__).parent / "format" / version for version in "12")
IMAGE_MTIME = 1_700_000_000
"""The images' mtime when a release read them. It is in stages' cache keys, and git drops it."""


class RecordingProgress(NullProgress):
    def __init__(self):
        self.messages = []

    def log_message(self, text):
        self.messages.append(text)


def copy_run(fixture_directory, destination):
    shutil.copytree(fixture_directory / "run-inputs", destination, dirs_exist_ok=True)
    for image in (destination / "images").iterdir():
        os.utime(image, (IMAGE_MTIME, IMAGE_MTIME))
    return shutil.copytree(
        fixture_directory / "run", destination / "run", copy_function=shutil.copyfile
    )
