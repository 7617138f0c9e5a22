"""Write a CSV file of per-image rows so that an interrupted command can resume it."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from catalog.labels.items import SkippedFile
from catalog.runtime.append_log import WORK_FILE_PREFIX, AppendLog
from catalog.runtime.atomic import rename_with_retry
from catalog.runtime.csv_writer import encode_csv_rows
from catalog.runtime.output_lock import lock_output_directory
from catalog.runtime.progress import Progress

_ROWS_FILE, _MESSAGES_FILE, _MARKER_FILE = "rows.csv", "remarks.jsonl", ".eyespot-table"


class CsvBatch(NamedTuple):
    """The encoded rows, skipped files and warnings of `image_count` consecutive images."""

    image_count: int
    csv_bytes: bytes
    skipped: list[SkippedFile]
    warnings: list[str]


@contextmanager
def write_resumable_csv(
    output_path: Path,
    input_fingerprint: str,
    header: Sequence[str],
    image_count: int,
    iter_batches_from: Callable[[int], Iterable[CsvBatch]],
    progress: Progress,
) -> Iterator[list[SkippedFile]]:
    """Write all batches, yield the skipped files, and replace `output_path` if the block succeeds.

    Until then the rows are stored in a hidden directory beside `output_path`. A later call with the
    same `input_fingerprint` resumes from them: `iter_batches_from` receives the index of the first
    unwritten image.
    """
    work_root = output_path.with_name(f"{WORK_FILE_PREFIX}{output_path.name}")
    directory, should_delete = work_root / input_fingerprint, False
    lock_message = f"Another command is writing {output_path}. Wait for it."
    try:
        with lock_output_directory(work_root, _MARKER_FILE, "command", lock_message):
            for stale_directory in filter(Path.is_dir, set(work_root.iterdir()) - {directory}):
                shutil.rmtree(stale_directory)
            directory.mkdir(exist_ok=True)
            try:
                skipped = _append_batches(
                    directory, header, image_count, iter_batches_from, progress
                )
            except BaseException:
                should_delete = not AppendLog(directory).record_count
                raise
            should_delete = True
            yield skipped
            rename_with_retry(directory / _ROWS_FILE, output_path)
    finally:
        # The lock file is in `work_root`, so delete the directory only after releasing it.
        if should_delete:
            shutil.rmtree(work_root, ignore_errors=True)


def _append_batches(
    directory: Path,
    header: Sequence[str],
    image_count: int,
    iter_batches_from: Callable[[int], Iterable[CsvBatch]],
    progress: Progress,
) -> list[SkippedFile]:
    """Replay the messages stored in `directory`, append the remaining batches, return all skips."""
    skipped: list[SkippedFile] = []

    def report_messages(skipped_files: Iterable[Sequence[str]], warnings: Iterable[str]) -> None:
        skipped.extend(map(SkippedFile._make, skipped_files))
        for warning in warnings:
            progress.log_message(warning)

    with AppendLog(directory) as log:
        header_bytes = b"" if log.record_count else encode_csv_rows([header])
        log.append_records(0, {_ROWS_FILE: header_bytes, _MESSAGES_FILE: b""})
        if log.record_count:
            progress.log_message(f"Resuming after {log.record_count:,} completed images.")
        for line in (directory / _MESSAGES_FILE).read_bytes().splitlines():
            report_messages(*json.loads(line))
        for batch in iter_batches_from(log.record_count):
            report_messages(*(messages := (batch.skipped, batch.warnings)))
            message_line = f"{json.dumps(messages)}\n" if any(messages) else ""
            data_by_file = {_ROWS_FILE: batch.csv_bytes, _MESSAGES_FILE: message_line.encode()}
            log.append_records(batch.image_count, data_by_file)
            progress.update("images", log.record_count, image_count)
    return skipped
