"""Kill a writer at random times and check that no acknowledged change is lost.

    python -m benchmarks.reliability.killed_writes tests/format/1/model

A writer adds, replaces, relabels and removes items in a seeded order, with small and large merges
running, until SIGKILL. The collection must then hold the acknowledged changes and at most one more,
and the next writer starts from it. Most writers are forked; the last are `eyespot serve`, killed
with all child processes. The control acknowledges before writing, so it must show losses. Use a
small model, so that many changes happen between kills and few kills occur during encoding.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil

import eyespot
from benchmarks.harness.clients import build_serve_arguments, start_server
from benchmarks.harness.results import write_results
from catalog.images.codec import Photo, encode_image
from serving.collection.collection import Collection
from serving.collection.versions import COLLECTION_DIRECTORY
from serving.collection.write import compaction
from serving.model.manifest import find_model_directory

# A fork of this process would inherit libvips without its threads, and hang.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["benchmarks.harness.clients", "pandas", "serving.model.model"])
KEY_COUNT = 40
COLD_KILL_COUNT = 15
"""The number of initial kills that may hit a writer's first change, which converts the format."""
State = dict[str, tuple[str, int]]
"""Maps an item id to its image digest and the value of its `step` column."""


def generate_image(step: int) -> bytes:
    return encode_image(np.random.default_rng(step).integers(256, size=(16, 16, 3), dtype=np.uint8))


def apply_step(state: State, step: int, index: Any = None) -> State:
    """Return the state after `step`, and apply the change to `index` if it is given."""
    rng, state = random.Random(step), dict(state)
    item_id = f"key-{rng.randrange(KEY_COUNT)}"
    operation = rng.choice(["upsert", "relabel", "remove"]) if item_id in state else "add"
    if operation == "remove":
        del state[item_id]
        call: tuple = ([item_id],), {}
    elif operation == "relabel":
        state[item_id], call = (state[item_id][0], step), (({item_id: {"step": step}},), {})
    else:
        state[item_id] = Photo.from_bytes(generate_image(step), item_id).digest, step
        call = (generate_image(step),), {"ids": item_id, "columns": {"step": step}}
    if index:
        getattr(index, operation)(*call[0], **call[1])
    return state


def read_state(directory: Path) -> State:
    collection = Collection(directory / COLLECTION_DIRECTORY)
    locations = filter(
        None, (collection.find_location(f"key-{index}") for index in range(KEY_COUNT))
    )
    return {
        item.id: (item.digest, collection.get_column_values(item)["step"]) for item in locations
    }


def run_writer(directory: Path, step: int, pipe: Connection, acknowledge_early: bool) -> None:
    compaction.SMALL_SEGMENT_ROWS = 16
    index, state = eyespot.load(directory, device="cpu").index, read_state(directory)
    pipe.send(step)
    while True:
        pipe.send(step + acknowledge_early)
        state, step = apply_step(state, step, index), step + 1


def kill_forked_writer(
    directory: Path, step: int, seconds: float, acknowledge_early: bool, is_warm: bool
) -> int:
    """Kill a writer after `seconds` and return its first unacknowledged step.

    If `is_warm`, the delay starts at the first acknowledgement.
    """
    receiver, sender = multiprocessing.Pipe()
    child = FORK_SERVER.Process(
        target=run_writer, args=(directory, step, sender, acknowledge_early)
    )
    child.start()
    for _ in range(2 + is_warm):
        step = receiver.recv()
    time.sleep(seconds)
    assert child.is_alive()
    child.kill()
    child.join()
    while receiver.poll():
        step = receiver.recv()
    return step


def kill_http_writer(directory: Path, step: int, seconds: float) -> int:
    def kill_processes() -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    with (
        patch.dict(os.environ, EYESPOT_WRITE_TOKEN="benchmark"),
        start_server(build_serve_arguments(directory)) as server,
    ):
        processes = [
            *server.list_replicas(),
            server.process,
            *server.process.children(recursive=True),
        ]
        index, state = eyespot.connect(server.url, retries=0).index, read_state(directory)
        (timer := threading.Timer(10 * seconds, kill_processes)).start()
        with suppress(eyespot.UserError):
            while True:
                state, step = apply_step(state, step, index), step + 1
        timer.join()
    return step


def run_trial(directory: Path, name: str, kill_count: int) -> dict:
    rng, step, acknowledged, lost, unacknowledged = random.Random(0), 0, 0, 0, 0
    for kill_index in range(kill_count):
        state, seconds = read_state(directory), rng.uniform(0.02, 0.5)
        if name == "eyespot serve":
            end = kill_http_writer(directory, step, seconds)
        else:
            end = kill_forked_writer(
                directory, step, seconds, name == "control", is_warm=kill_index >= COLD_KILL_COUNT
            )
        for acknowledged_step in range(step, end):
            state = apply_step(state, acknowledged_step)
        actual = read_state(directory)
        lost += actual not in (state, apply_step(state, end))
        unacknowledged += actual == apply_step(state, end)
        acknowledged, step = acknowledged + end - step, end + 1
    counts = {"acknowledged": acknowledged, "kills_that_lost_one": lost}
    return (
        {"writer": name, "kills": kill_count} | counts | {"made_but_unacknowledged": unacknowledged}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    model, rows = find_model_directory(parser.parse_args().run), []
    for name, kill_count in [("model.index", 150), ("control", 20), ("eyespot serve", 5)]:
        with tempfile.TemporaryDirectory() as temp_directory:
            rows.append(
                run_trial(shutil.copytree(model, Path(temp_directory, "model")), name, kill_count)
            )
    write_results("killed-writes", rows)


if __name__ == "__main__":
    main()
