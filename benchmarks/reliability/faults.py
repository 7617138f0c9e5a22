"""Kill a worker, a node or the driver, or fill the disk, in every stage of a fit on a cluster.

    python -m benchmarks.reliability.faults SMALL_DISK [--faults worker node driver disk]

SMALL_DISK is a directory on a dedicated file system of about 500 MB, which this script fills. Each
fault type gets one small fit of procedural moths and is injected once per stage. The result is then
compared with an uninterrupted fit.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from mlflow import MlflowClient

import eyespot
from benchmarks.harness.loopback import (
    BIN_DIRECTORY,
    LoopbackCluster,
    kill_process_tree,
    list_process_tree,
    start_cluster,
    wait_until,
)
from benchmarks.harness.results import write_results
from catalog.runtime.output_lock import compute_file_digest
from catalog.synthetic.demo import LABEL_COLUMNS, write_specimens
from trainers.log import TrainingLog

TRAINING_STAGES = ("gan", "pretrain", "trial-dhrl", "trial-real", "finetune")
FIRST_OUTPUT_PATTERNS = {
    "pack": "shards/*",
    "generate": "generated.u8",
    "features": "shards/*",
    "index": ".working-vectors/shards/*",
}
STAGES = (
    "pack",
    "gan",
    "generate",
    *TRAINING_STAGES[1:],
    "features",
    "templates",
    "export",
    "index",
    "report",
)
FAULTS = ("worker", "node", "driver", "disk")
CHECKPOINT_INTERVAL = 50
SETTINGS = {
    "ladder": {"size": 24, "widths": "16,16,16,16", "batch": 16, "augment_below": 0},
    "gan": {"steps": 100, "width": 8, "batch": 8, "generated": 2000},
    "backbone": {"name": "ladder"},
    "loop": {"checkpoint_every": CHECKPOINT_INTERVAL},
}
SETTINGS["atlas"] = {"enabled": False}
SETTINGS["ladder"] |= {"pretrain_steps": 100, "trial_steps": 100, "steps": 100}


class FitProcess:
    def __init__(
        self, data: tuple[Path, Path], run: Path, cluster: LoopbackCluster, worker_count: int = 1
    ) -> None:
        self.run, self.cluster, self.log = run, cluster, Path(data[1].parent, f"{run.name}.log")
        self.command = [
            BIN_DIRECTORY / "eyespot",
            "fit",
            data[0],
            "--labels",
            data[1],
            "--out",
            run,
        ]
        self.command += [f"--address={cluster.address}", f"--workers={worker_count}"]
        self.command += [f"--label-column={name}" for name in LABEL_COLUMNS]
        self.command += [
            f"--set={group}.{key}={v}" for group in SETTINGS for key, v in SETTINGS[group].items()
        ]
        self.start_process()

    def start_process(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.cluster.environment, stdout=log, stderr=log
            )

    @property
    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def is_done(self, stage: str) -> bool:
        state = self.run / stage / ".stage.json"
        return state.exists() and "files" in json.loads(state.read_bytes())

    def read_step(self, stage: str) -> int:
        entries = TrainingLog(self.run / stage).read_entries()
        return int(entries[-1]["step"]) if entries else 0

    def is_in_progress(self, stage: str) -> bool:
        """Return whether training is past its first checkpoint, or another stage has output."""
        if stage in TRAINING_STAGES:
            return self.read_step(stage) > CHECKPOINT_INTERVAL
        return any((self.run / stage).glob(FIRST_OUTPUT_PATTERNS.get(stage, ".stage.json")))


def list_workers(node: subprocess.Popen) -> list[psutil.Process]:
    """Return the node's Ray Train workers or, if it has none, its other Ray workers."""
    titles = {}
    for process in list_process_tree(node):
        with suppress(psutil.Error, IndexError):
            titles[process] = process.cmdline()[0]
    trainers = [process for process in titles if "RayTrainWorker" in titles[process]]
    return trainers or [
        process for process in titles if titles[process].startswith(("ray::Map", "ray::IDLE"))
    ]


def inject_fault(fault: str, fit: FitProcess, filler_path: Path) -> None:
    if fault == "driver":
        kill_process_tree(fit.process)
    elif fault == "disk":
        with filler_path.open("wb", buffering=0) as file, suppress(OSError):
            while file.write(bytes(2**24)):
                pass
    elif fault == "worker":
        for process in (worker for node in fit.cluster.processes for worker in list_workers(node)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    else:
        alive = [node for node in fit.cluster.processes[1:] if node.poll() is None]
        kill_process_tree(
            max(
                alive,
                key=lambda node: sum("Train" in process.name() for process in list_workers(node)),
            )
        )


def check_model(run: Path, paths: list[Path]) -> str:
    """Return "right" if encoding `paths` reproduces the stored codes, else "WRONG" or "none"."""
    try:
        model = eyespot.load(run)
    except eyespot.UserError:
        return "none"
    files = model.collection.items.files
    stored = model.collection.arrays["codes"][[files.index(path.name) for path in paths]]
    return "right" if np.allclose(model.encode(paths), stored, atol=1e-4) else "WRONG"


def measure_recovery(
    fault: str, stage: str, fit: FitProcess, filler_path: Path, paths: list[Path]
) -> dict:
    wait_until(lambda: fit.is_in_progress(stage) or fit.has_exited, 600, 0.005)
    is_in_stage, fault_step = not fit.is_done(stage), fit.read_step(stage)
    inject_fault(fault, fit, filler_path)
    fault_time, min_step, status = time.monotonic(), [fault_step], None
    if fault == "disk":
        status = fit.process.wait(600)
        filler_path.unlink()
    model_state = check_model(fit.run, paths)
    if fault in ("driver", "disk"):
        fit.start_process()

    def has_recovered() -> bool:
        min_step.append(min(min_step.pop(), fit.read_step(stage)))
        return (
            fit.is_done(stage)
            or fit.has_exited
            or (stage in TRAINING_STAGES and fit.read_step(stage) > fault_step + 25)
        )

    if fault == "node":
        # Add the replacement node only after the fit has resumed without it.
        wait_until(lambda: min_step[0] < fault_step or has_recovered(), 600, 0.005)
        fit.cluster.add_node(1)
    wait_until(has_recovered, 600, 0.005)
    return {
        "fault": fault,
        "stage": stage,
        "struck_in_stage": is_in_stage,
        "exit_status": status,
        "model_after_fault": model_state,
        "steps_lost": fault_step - min_step[0] if stage in TRAINING_STAGES else None,
        "seconds_to_go_on": round(time.monotonic() - fault_time),
    }


def check_final_model(fault: str, fit: FitProcess, reference: Path, paths: list[Path]) -> dict:
    status = fit.process.wait(900)
    compared_files = [
        "pack/contents.json",
        "model/ladder.safetensors",
        "model/templates.safetensors",
    ]
    equal = [
        compute_file_digest(fit.run / name) == compute_file_digest(reference / name)
        for name in compared_files
    ]
    client = MlflowClient(f"sqlite:///{fit.run.parent}/mlflow.db")
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return {
        "fault": fault,
        "stage": "the end",
        "exit_status": status,
        "model_after_fault": check_model(fit.run, paths),
        "same_pixels": equal[0],
        "same_weights": all(equal),
        "tracebacks": fit.log.read_text().count("Traceback"),
        "left_running": len(client.search_runs(experiments, "attributes.status = 'RUNNING'")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("disk", type=Path)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temp_directory, start_cluster((0, 1, 1)) as cluster:
        data = write_specimens(Path(temp_directory, "moths"), 600)
        paths = sorted(data[0].iterdir())[::50]
        reference = FitProcess(data, Path(temp_directory, "reference", "alone"), cluster)
        wait_until(lambda: reference.is_in_progress("pack") or reference.has_exited)
        concurrent_command = [*reference.command, "--set=seed=1"]
        exit_status = subprocess.run(
            concurrent_command, env=cluster.environment, capture_output=True
        ).returncode
        rows.append({"fault": "a second fit", "stage": "pack", "exit_status": exit_status})
        assert reference.process.wait() == 0, reference.log.read_text()
        for fault in arguments.faults:
            with tempfile.TemporaryDirectory(dir=arguments.disk) as directory:
                # The node fault needs two workers. The others use one, for reproducible weights.
                fit = FitProcess(data, Path(directory, fault), cluster, 2 if fault == "node" else 1)
                try:
                    for stage in STAGES:
                        rows.append(
                            measure_recovery(fault, stage, fit, Path(directory, "ballast"), paths)
                        )
                        print(rows[-1], flush=True)
                    rows.append(check_final_model(fault, fit, reference.run, paths))
                    print(rows[-1], flush=True)
                finally:
                    kill_process_tree(fit.process)
                    print(fit.log.read_text(), flush=True)
    write_results("faults", rows)


if __name__ == "__main__":
    main()
