"""Reserving cluster resources, and checking that nodes match the driver."""

from dataclasses import replace

import pytest
import ray

from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from catalog.runtime.resources import get_cpu_count
from cluster.ray.capacity import WorkerGroup, wait_for_worker_group
from cluster.ray.connection import _check_address_reachable
from cluster.ray.nodes import check_nodes, describe_node_problem, probe_node


def test_worker_is_not_split_across_nodes():
    nodes = [{"CPU": 3}, {"CPU": 3, "GPU": 2}]
    assert WorkerGroup(2, 3, False).fits_on_nodes(nodes)
    assert WorkerGroup(2, 1, True).fits_on_nodes(nodes)
    assert not WorkerGroup(3, 2, False).fits_on_nodes(nodes)
    assert not WorkerGroup(2, 2, True).fits_on_nodes(nodes)


def test_wait_for_busy_cluster_times_out(ray_session, monkeypatch):
    monkeypatch.setattr("cluster.ray.capacity.RESERVATION_TIMEOUT_SECONDS", 1)
    reservation = ray.util.placement_group([{"CPU": get_cpu_count()}])
    assert reservation.wait(60)
    try:
        with pytest.raises(UserError, match=r"Timed out.*resources for 1 worker.*cluster\.wait"):
            wait_for_worker_group([1], 1, False, 0, NullProgress())
    finally:
        ray.util.remove_placement_group(reservation)
    group = wait_for_worker_group([get_cpu_count() + 1, 1], 1, False, 60, NullProgress())
    assert group == WorkerGroup(1, 1, False)


def test_thread_count_shrinks_to_the_free_cores(ray_session, monkeypatch):
    monkeypatch.setattr("cluster.ray.capacity.RESERVATION_TIMEOUT_SECONDS", 2)
    group = wait_for_worker_group([1], get_cpu_count() + 1, False, 60, NullProgress())
    assert group.thread_count == get_cpu_count()
    if get_cpu_count() > 1:
        reservation = ray.util.placement_group([{"CPU": get_cpu_count() - 1}])
        assert reservation.wait(60)
        try:
            group = wait_for_worker_group([1], get_cpu_count(), False, 60, NullProgress())
            assert group.thread_count == 1
        finally:
            ray.util.remove_placement_group(reservation)


def test_mismatched_node_is_reported(ray_session, tmp_path):
    check_nodes([tmp_path], tmp_path)
    with pytest.raises(UserError, match=r"The node .*127\.0\.0\.1.* cannot find .*elsewhere"):
        check_nodes([tmp_path / "elsewhere"], tmp_path)
    report = probe_node(None, [])
    outdated_report = replace(report, versions=report.versions | {"ray": "2.9.0"})
    problem = describe_node_problem(outdated_report, report.versions)
    assert f"has ray 2.9.0, but the driver has {ray.__version__}" in problem
    problem = describe_node_problem(probe_node(tmp_path / "token", []), report.versions)
    assert "cannot find the driver's" in problem


@pytest.mark.parametrize(
    ("address", "hint"),
    [("http://127.0.0.1:0", "eyespot submit"), ("127.0.0.1:port", "ray start --head")],
)
def test_invalid_address_is_rejected_before_connecting(address, hint):
    with pytest.raises(UserError, match=hint):
        _check_address_reachable(address)
