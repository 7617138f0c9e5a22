"""Starting a local Ray, in a subprocess because the tests share one that is already running."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, time
import psutil, ray
from ray._private import services
from catalog.runtime.errors import UserError
from cluster.ray.local import ensure_local_ray

get_node, raylets = services.get_node, []

def fail_once(*arguments):
    services.get_node = get_node
    raylets.extend(child for child in psutil.Process().children() if child.name() == "raylet")
    if sys.argv[1] == "kill":
        raylets[0].kill()
        time.sleep(0.5)
    raise Exception("The current node timed out during startup.")

services.get_node = fail_once
try:
    with ensure_local_ray():
        is_first_stopped = not raylets[0].is_running() or raylets[0].status() == "zombie"
        print(ray.get(ray.remote(lambda: 42).remote()), is_first_stopped)
except UserError as error:
    print(error)
"""


def run_start_script(mode):
    command = [sys.executable, "-c", SCRIPT, mode]
    return subprocess.check_output(command, text=True, timeout=120)


@pytest.mark.long
def test_start_is_retried_after_a_timeout():
    assert run_start_script("timeout") == "42 True\n"


def test_start_is_not_retried_after_the_raylet_exits():
    assert run_start_script("kill").startswith("Ray's raylet process exited")
