import pytest

from robust_trainer import host_memory

JOB = "system.slice/slurmstepd.scope/job_7"
V1, V2 = (
    ("memory", "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100"),
    ("", "memory.max", "anon 300\nshmem 100"),
)


@pytest.mark.parametrize(
    ("membership", "limited", "layout"),
    [
        ("0::/", "", V2),
        (f"0::/{JOB}/step_0/user/task_0", JOB, V2),
        (f"5:cpu,cpuacct:/\n4:memory:/{JOB}/step_0\n0::/", JOB, V1),
        ("4:memory:/docker/abc", "", V1),  # A container sees its own group as the root.
    ],
)
def test_the_tightest_group_counts(tmp_path, membership, limited, layout):
    mount, limit, used = layout
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for group, value in ((f"{limited}/step_0".lstrip("/"), "max"), (limited, "1000")):
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(value)
        (folder / "memory.stat").write_text(f"{used}\nfile 500")
    assert host_memory.free_bytes(tmp_path) == 600
