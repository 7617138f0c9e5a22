"""No mutation of a valid input makes a parser crash, hang or exhaust memory."""

import signal
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pyarrow as pa
import pytest

from catalog.runtime.errors import UserError
from fuzz_targets import TARGET_FACTORIES, encode_parquet, prepare_directory
from mutation import generate_mutations

MAX_CPU_SECONDS, MAX_EXTRA_BYTES = 20, 8 * 2**30
EXTRA_TOKENS = [
    token.encode()
    for token in ("-", "inf", "²", "٣", "1/0", "~x", '"\\u0000"', '"\\ud800"', "{", "%", "x" * 300)
]


@contextmanager
def limit_resources():
    """Cap the block's CPU time and additional address space, on Linux."""
    with ExitStack() as stack:
        if psutil.LINUX:
            process = psutil.Process()
            limits = process.rlimit(psutil.RLIMIT_AS)
            if limits[0] == psutil.RLIM_INFINITY:
                max_bytes = process.memory_info().vms + MAX_EXTRA_BYTES
                process.rlimit(psutil.RLIMIT_AS, (max_bytes, limits[1]))
                stack.callback(process.rlimit, psutil.RLIMIT_AS, limits)
            handler = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail("The parser hangs."))
            stack.callback(signal.signal, signal.SIGVTALRM, handler)
            signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS)
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        yield


@pytest.mark.parametrize("mutation_count", [3, pytest.param(50, marks=pytest.mark.long)])
@pytest.mark.parametrize("group", TARGET_FACTORIES)
def test_mutated_input_is_parsed_or_raises_user_error(group, mutation_count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_directory()
    for seed, (name, (data, parse)) in enumerate(TARGET_FACTORIES[group]().items()):
        parse(data)
        for mutated in generate_mutations(data, mutation_count, seed, EXTRA_TOKENS):
            try:
                with limit_resources(), suppress(UserError):
                    parse(mutated)
            except BaseException as error:
                error.add_note(f"The target {name!r} was given {mutated!r:.2000}")
                raise


@pytest.mark.parametrize(
    ("group", "name", "data", "message"),
    [
        ("arguments", "glob", b"images/{1..99999999999}.png", "expands to over"),
        ("arguments", "glob", b"images/" + b"{" * 2000 + b"}" * 2000, "brace"),
        ("settings", "--config", b'ladder.init = "\\u0000"', "null character"),
        ("tables", "points.csv", b"file,x" + b"9" * 5000 + b",y1\na,1,1\n", "must have the col"),
        (
            "tables",
            "labels.parquet",
            encode_parquet(pa.table({"file": ["a"], "day": pa.array([2**30], pa.date32())})),
            "outside the years",
        ),
    ],
    ids=range(5),
)
def test_extreme_input_raises_user_error(group, name, data, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_directory()
    parse = TARGET_FACTORIES[group]()[name].parse
    with limit_resources(), pytest.raises(UserError, match=message):
        parse(data)
