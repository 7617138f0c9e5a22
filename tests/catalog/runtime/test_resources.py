"""Memory and CPU limits of nested cgroups, in the layouts of Slurm and Docker."""

import pytest

from catalog.runtime import resources

JOB = "system.slice/slurmstepd.scope/job_7"
CGROUP_V2_FILES = {
    "proc/self/cgroup": f"0::/{JOB}/step_0/user/task_0",
    f"sys/fs/cgroup/{JOB}/memory.max": "1000000",
    f"sys/fs/cgroup/{JOB}/step_0/memory.max": "max",
    f"sys/fs/cgroup/{JOB}/step_0/cpu.max": "50000 100000",
    f"sys/fs/cgroup/{JOB}/cpu.max": "max 100000",
}
CGROUP_V1_FILES = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/slurm/job_7/step_0",
    "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": "1000000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2**63 - 4096),
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES], ids=["v1", "v2"])
def test_lowest_ancestor_cgroup_limit_applies(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "FILESYSTEM_ROOT", tmp_path)
    assert (resources.get_memory_limit(), resources.get_cpu_count.__wrapped__()) == (1_000_000, 1)
