"""`InferencePool` batching across requests."""

from threading import Event

import numpy as np
import pytest

from serving.model.inference.batching import InferencePool


def double_numbers(numbers):
    if min(numbers) < 0:
        raise ValueError("negative")
    return [2 * number for number in numbers]


def test_queued_jobs_are_batched_and_failures_are_isolated():
    pool, release_event, batch_sizes = InferencePool(1), Event(), []
    blocking_results = pool.map(release_event.wait, [60])
    pool.on_batch = batch_sizes.append
    futures = [pool.submit_batched(double_numbers, jobs) for jobs in ([1, 2], [-1], [9], [3, 4, 5])]
    [other_future] = pool.submit_batched(sorted, [7])
    assert futures[2][0].cancel()
    release_event.set()
    results = [[future.result(60) for future in futures[index]] for index in (0, 3)]
    assert results == [[2, 4], [6, 8, 10]]
    with pytest.raises(ValueError, match="negative"):
        futures[1][0].result(60)
    assert other_future.result(60) == 7 and batch_sizes == [6, 1] and [*blocking_results] == [True]


def test_nested_use_of_single_thread_pool_does_not_deadlock():
    pool = InferencePool(1)
    network = pool.wrap_network(lambda rows: [2 * rows, -rows])

    def run_batch(jobs):
        return network(np.array([*pool.map(abs, jobs)]))[0]

    assert [future.result(60) for future in pool.submit_batched(run_batch, [-1, 2])] == [2, 4]
    assert [output.tolist() for output in network(np.arange(3))] == [[0, 2, 4], [0, -1, -2]]


def test_job_that_fails_preprocessing_is_not_batched():
    pool, release_event, batch_sizes, preprocessed_jobs = InferencePool(1), Event(), [], []
    blocking_results = pool.map(release_event.wait, [60])
    pool.on_batch = batch_sizes.append
    futures = pool.submit_batched(
        double_numbers, "1x23", lambda text: preprocessed_jobs.append(text) or int(text)
    )
    assert futures[2].cancel()
    release_event.set()
    assert [futures[index].result(60) for index in (0, 3)] == [2, 6]
    assert isinstance(futures[1].exception(60), ValueError)
    assert batch_sizes == [2]
    assert preprocessed_jobs == ["1", "x", "3"]
    assert [*blocking_results] == [True]


def test_stale_dispatch_does_not_take_newer_jobs():
    pool, release_event, batch_sizes, late_futures = InferencePool(1), Event(), [], []
    blocking_results = pool.map(release_event.wait, [60])
    pool.on_batch = batch_sizes.append
    [first_future] = pool.submit_batched(double_numbers, [1])
    first_arrival = pool.map(
        lambda job: late_futures.extend(pool.submit_batched(double_numbers, [job])), [3]
    )
    pool.submit_batched(double_numbers, [2])
    second_arrival = pool.map(
        lambda job: late_futures.extend(pool.submit_batched(double_numbers, [job])), [4]
    )
    release_event.set()
    assert [*blocking_results, *first_arrival, *second_arrival] == [True, None, None]
    assert [future.result(60) for future in (first_future, *late_futures)] == [2, 6, 8]
    assert batch_sizes == [2, 2]
