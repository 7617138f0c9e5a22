"""Run the workbench's commands one at a time, in subprocesses that outlive the browser tab."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from catalog.runtime.atomic import write_text
from catalog.runtime.errors import UserError
from catalog.runtime.fingerprints import compute_fingerprint, get_file_signature
from catalog.runtime.progress import LOG_INTERVAL_VARIABLE
from eyespot.workbench.command_lines import (
    COMMAND_BUILDERS,
    format_command_line,
    parse_command_lines,
)
from eyespot.workbench.fit_inputs import (
    FitInputs,
    compute_fit_inputs,
    list_changed_fit_inputs,
    write_fit_inputs,
)
from eyespot.workbench.project import Project
from serving.model.manifest import MANIFEST_FILE

HISTORY_FILE, LOG_DIRECTORY = "commands.txt", "logs"
MAX_LOG_LINES, LOG_TAIL_BYTES, STOP_TIMEOUT_SECONDS = 200, 2**20, 60
_INPUT_FLAG = re.compile("--(labels|from|palette|regions|marks|tree)=")
_STEP_LINE = re.compile(r"(.+): ([\d,]+) of ([\d,]+), (\d+) s left")


class JobProgress(BaseModel):
    task: str
    done: int
    total: int
    seconds_left: int


class WorkbenchJobStatus(BaseModel):
    """The state of one job, as sent to the page."""

    command: str
    """The command line for the current options."""
    state: str = "new"
    """One of new, running, stopping, done, stopped or failed."""
    is_outdated: bool = False
    """Whether the options, annotations, photographs or model changed since the job ran."""
    lines: list[str] = []
    step: JobProgress | None = None
    ran: int = 0
    """The mtime of the job's record in milliseconds, which changes with every run."""


class _JobRecord(BaseModel):
    """A job's stored state and the fingerprint of its inputs."""

    state: str
    inputs: str


class JobRunner:
    """Starts, stops and reports on the jobs of one project."""

    def __init__(self, project: Project, get_source_signature: Callable[[], str]) -> None:
        """`get_source_signature` returns a value that changes whenever the photographs do."""
        self._project, self._get_source_signature = project, get_source_signature
        self._lock = threading.Lock()
        self._process: subprocess.Popen | None = None
        self._wait_thread: threading.Thread | None = None
        self._running_job, self._is_stopping = "", False

    @property
    def is_busy(self) -> bool:
        return bool(self._running_job)

    def start_job(self, name: str) -> None:
        """Start the job `name`, preempting an estimate.

        Raise UserError if another job is running, or if the model predates an input of this job.
        """
        project = self._project
        with self._lock:
            if self._running_job == "estimate" and name != "estimate":
                self.close(0)
            if self._running_job:
                raise UserError(f"The {self._running_job} job is still running. Wait, or stop it.")
            if changed_inputs := list_changed_fit_inputs(project, name):
                raise UserError(
                    f"The {' and the '.join(changed_inputs)} changed after the fit, and {name} "
                    "would use the model's previous values. Run the fit again first."
                )
            fit_inputs, model_signature = compute_fit_inputs(project), self._get_model_signature()
            arguments, inputs = COMMAND_BUILDERS[name](project), self._fingerprint_inputs(name)
            # Recorded in advance, so that the state is correct if this process is killed.
            self._write_record(name, _JobRecord(state="stopped", inputs=inputs))
            environment = os.environ | {LOG_INTERVAL_VARIABLE: "1", "PYTHONUTF8": "1"}
            environment.pop("MLFLOW_TRACKING_URI", None)
            with self._get_log_path(name).open("wb") as log:
                # -P keeps a numpy.py among the photographs from being imported.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "eyespot", *arguments],
                    cwd=project.directory,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=log,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
            self._running_job, self._is_stopping = name, False
            command = format_command_line(arguments)
            job = self._process, name, inputs, command, fit_inputs, model_signature
            self._wait_thread = threading.Thread(target=self._await_exit, args=job)
            self._wait_thread.start()

    def _await_exit(
        self,
        process: subprocess.Popen,
        name: str,
        inputs: str,
        command: str,
        fit_inputs: FitInputs,
        model_signature: tuple | None,
    ) -> None:
        exit_code = process.wait()
        is_stopped = self._is_stopping or exit_code == 130
        state = "done" if not exit_code else "stopped" if is_stopped else "failed"
        try:
            # A fit can export its model and then be stopped or fail in a later stage.
            if name == "fit" and (not exit_code or model_signature != self._get_model_signature()):
                write_fit_inputs(self._project, fit_inputs)
            self._write_record(name, _JobRecord(state=state, inputs=inputs))
            if not exit_code and name != "estimate":
                self._update_history(name, command)
        finally:
            self._running_job = ""

    def _update_history(self, name: str, command: str) -> None:
        """Record `command` as the only entry for job `name`, as earlier runs' inputs are stale."""
        path = self._project.resolve_work_path(HISTORY_FILE)
        script = path.read_bytes().decode("utf-8", "replace") if path.exists() else ""
        commands = parse_command_lines(script) | {name: command}
        write_text(
            path, "".join(f"{commands[job]}\n" for job in COMMAND_BUILDERS if job in commands)
        )

    def stop_job(self) -> None:
        """Interrupt the running job as Ctrl-C would, so that a fit can be resumed."""
        if self._process and self._running_job and not self._is_stopping:
            self._is_stopping = True
            self._process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT))

    def close(self, timeout_seconds: float = STOP_TIMEOUT_SECONDS) -> None:
        """Stop the running job, and kill it if it has not exited after `timeout_seconds`."""
        self.stop_job()
        if self._process and self._wait_thread:
            self._wait_thread.join(timeout_seconds)
            self._process.kill()
            self._wait_thread.join()

    def get_status(self, name: str) -> WorkbenchJobStatus:
        """Return the state, log tail and progress of the job `name`."""
        running_job, path = self._running_job, self._get_log_path(name).with_suffix(".json")
        command = format_command_line(COMMAND_BUILDERS[name](self._project))
        status = WorkbenchJobStatus(command=command)
        try:
            record = _JobRecord.model_validate_json(path.read_bytes())
            log = self._get_log_path(name).open("rb")
        except OSError, ValidationError:
            return status
        status.state, status.ran = record.state, path.stat().st_mtime_ns // 1_000_000
        status.is_outdated = record.inputs != self._fingerprint_inputs(name) or bool(
            list_changed_fit_inputs(self._project, name)
        )
        with log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            lines = log.read().decode("utf-8", "replace").splitlines()
        status.lines = [line for line in lines if not _STEP_LINE.fullmatch(line)][-MAX_LOG_LINES:]
        if running_job == name:
            status.state = "stopping" if self._is_stopping else "running"
            if lines and (match := _STEP_LINE.fullmatch(lines[-1])):
                done, total, seconds = (int(text.replace(",", "")) for text in match.groups()[1:])
                status.step = JobProgress(
                    task=match[1], done=done, total=total, seconds_left=seconds
                )
        return status

    def has_current_output(self, name: str) -> bool:
        """Return whether the last run of job `name` succeeded and its inputs are unchanged."""
        status = self.get_status(name)
        return status.state == "done" and not status.is_outdated

    def _get_model_signature(self) -> tuple | None:
        directory = self._project.model_directory
        return get_file_signature(directory / MANIFEST_FILE) if directory else None

    def _fingerprint_inputs(self, name: str) -> str:
        """Return a fingerprint of the job's arguments, the photographs and its input files."""
        project = self._project
        arguments = COMMAND_BUILDERS[name](project)
        matches = map(_INPUT_FLAG.match, arguments)
        paths = [project.directory / match.string[match.end() :] for match in matches if match]
        if arguments[0] == "fit":
            paths += project.mask_paths
        elif project.model_directory:
            paths.append(project.model_directory / MANIFEST_FILE)
            if name in ("report", "render"):
                paths.append(self._get_log_path("measure"))
        signatures = [*map(get_file_signature, paths)]
        return compute_fingerprint(arguments, self._get_source_signature(), signatures)

    def _get_log_path(self, name: str) -> Path:
        return self._project.resolve_work_path(f"{LOG_DIRECTORY}/{name}.txt")

    def _write_record(self, name: str, record: _JobRecord) -> None:
        write_text(self._get_log_path(name).with_suffix(".json"), record.model_dump_json())
