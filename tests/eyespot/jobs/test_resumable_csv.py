"""An interrupted CSV write resumes from its last checkpoint."""

import pytest

from catalog.labels.items import SkippedFile
from catalog.runtime.progress import NullProgress
from eyespot.jobs.resumable_csv import CsvBatch, write_resumable_csv


def write_table(output_path, fingerprint="key", interrupt_row=None):
    processed_rows = []

    def iter_batches(start):
        for row in range(start, 5):
            if row == interrupt_row:
                raise KeyboardInterrupt
            processed_rows.append(row)
            yield (
                CsvBatch(1, b"", [SkippedFile("b", "broken")], [])
                if row == 1
                else CsvBatch(1, b"%d\n" % row, [], [])
            )

    with write_resumable_csv(
        output_path, fingerprint, ["file"], 5, iter_batches, NullProgress()
    ) as skipped:
        assert skipped == [("b", "broken")]
    return processed_rows


@pytest.mark.parametrize(
    ("change", "resume_row"), [("torn", 3), ("truncated", 0), ("new fingerprint", 0)]
)
def test_resumes_after_torn_write_and_restarts_if_invalidated(
    change, resume_row, tmp_path, monkeypatch
):
    monkeypatch.setattr("catalog.runtime.append_log.CHECKPOINT_INTERVAL_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        write_table(output_path := tmp_path / "codes.csv", interrupt_row=3)
    [rows_path] = tmp_path.rglob("rows.csv")
    rows_path.write_bytes(
        rows_path.read_bytes()[:-1] if change == "truncated" else rows_path.read_bytes() + b"half"
    )
    assert not output_path.exists()
    assert write_table(output_path, "other" if change == "new fingerprint" else "key") == [
        *range(resume_row, 5)
    ]
    assert (output_path.read_text(), [*tmp_path.iterdir()]) == ("file\n0\n2\n3\n4\n", [output_path])
