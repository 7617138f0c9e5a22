"""An audit hook that fails on Linux for operations that would fail on Windows or macOS."""

import os
import sys
from contextlib import suppress

REPOSITORY_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
PACKAGE_PATH_PREFIXES = tuple(
    f"{REPOSITORY_ROOT}/{name}/"
    for name in ("eyespot", "cluster", "serving", "trainers", "studies", "index", "catalog")
)
CONFLICTING_IMPORTS = {"torch": "faiss", "faiss": "torch"}


def list_open_files():
    """Yield the path of every file that this process has open or memory-mapped."""
    with open("/proc/self/maps", errors="replace") as maps:
        yield from (line[line.index("/") :].rstrip() for line in maps if "/pytest-" in line)
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{descriptor}")


def is_project_frame(frame):
    while frame and frame.f_code.co_filename.startswith(os.path.dirname(os.__file__)):
        frame = frame.f_back
    return frame and frame.f_code.co_filename.startswith(PACKAGE_PATH_PREFIXES)


def check_audit_event(event, arguments):
    if event == "import":
        conflicting_module = sys.modules.get(CONFLICTING_IMPORTS.get(arguments[0], ""))
        assert not conflicting_module or "_pytest" in sys.modules, (
            "macOS aborts with both torch and FAISS."
        )
    elif event in ("os.rename", "os.remove", "shutil.rmtree"):
        paths = [str(argument) for argument in arguments[:2] if "/pytest-" in str(argument)]
        paths = [*filter(os.path.exists, paths)]
        if paths and is_project_frame(sys._getframe(1)):
            prefixes = tuple(f"{path}/" for path in paths)
            files = {file for file in list_open_files() if f"{file}/".startswith(prefixes)}
            assert not files, f"Windows would reject {event} of {paths}, as {files} are open."
