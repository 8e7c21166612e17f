"""A container of 4 CPUs and 8 GiB, on a host of 96 cores and 1 TiB, is used by its own limits."""

import os
from types import SimpleNamespace

import psutil
import pytest
from support import noise, write

import tilewright as tw
from tilewright.cluster.pools.hardware import default_cpu_workers
from tilewright.core import cgroups
from tilewright.core.memory import available_memory

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712


def version_2(membership, files):
    return f"0::{membership}", ["/ {}/fs rw - cgroup2 cgroup2 rw"], files


def version_1(membership, mounted, files):
    """The two controllers have their own mounts, beside an empty one of version 2."""
    mounts = [
        f"{mounted} {{}}/fs/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct",
        f"{mounted} {{}}/fs/memory rw shared:10 - cgroup cgroup rw,memory",
        "/ {}/fs/cpuset rw - cgroup cgroup rw,cpuset",
        "/ {}/fs/unified rw - cgroup2 cgroup2 rw",
    ]
    return f"5:cpuset:/\n4:memory:{membership}\n2:cpu,cpuacct:{membership}\n0::/", mounts, files


def limits_1(folder, quota=400_000, memory=8 * GIB):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100_000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def limits_2(folder, quota=400_000, memory=8 * GIB):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


CONTAINERS = {
    "2, in its own namespace": version_2("/", limits_2(".")),
    "2, limited from above": version_2("/job/step", limits_2("job") | limits_2("job/step", "max", "max")),
    "2, limited within": version_2("/job/step", limits_2("job", 800_000, 64 * GIB) | limits_2("job/step")),
    "2, throttled": version_2("/job", limits_2("job", memory="max") | {"job/memory.high": 8 * GIB}),
    "1, limited from above": version_1("/job/step", "/", limits_1("job") | limits_1("job/step", -1, V1_UNLIMITED)),
    "1, with only its group mounted": version_1("/docker/a1", "/docker/a1", limits_1(".")),
    "1, within that": version_1("/docker/a1/x", "/docker/a1", limits_1(".", -1, V1_UNLIMITED) | limits_1("x")),
    "1, under a pod's limit": version_1(
        "/pod/a1",
        "/pod/a1",
        limits_1(".", memory=V1_UNLIMITED) | {"memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}"},
    ),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Puts this process on the large host, in the cgroups that it is then given."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1024 * GIB))
    monkeypatch.setattr(cgroups, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_MOUNTS", tmp_path / "mountinfo")

    def enter(membership, mounts, files):
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        mounts = ["/ / rw - ext4 /dev/sda rw", *mounts]
        (tmp_path / "mountinfo").write_text("".join(f"30 20 0:26 {mount.format(tmp_path)}\n" for mount in mounts))
        for name, text in files.items():
            (file := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")

    return enter


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_bound_the_cores_the_memory_and_the_workers(name, enter):
    enter(*CONTAINERS[name])
    assert (cgroups.usable_cores(), available_memory(), default_cpu_workers()) == (4, 8 * GIB, 4)


def test_a_run_plans_its_workers_and_their_budgets_by_the_limits(enter, source, output):
    write(source, noise((8, 8)), 4)
    enter(*CONTAINERS["2, limited from above"])
    memory = tw.run(source, output, tw.ops.copy, device="cpu", dry_run=True).plan["memory"]
    assert memory == int(0.6 * 8 * GIB / 4)


@pytest.mark.parametrize(("quota", "cores"), [(50_000, 1), (250_000, 3), (20_000_000, 96), ("max", 96)])
def test_a_part_of_a_core_counts_as_one(quota, cores, enter):
    enter(*version_2("/", limits_2(".", quota)))
    assert cgroups.usable_cores() == cores


@pytest.mark.parametrize(
    "container",
    [
        version_2("/job/step", limits_2("job") | {"job/memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}\nshmem {GIB}"}),
        version_1(
            "/job/step",
            "/",
            limits_1("job")
            | {"memory/job/memory.stat": f"shmem 0\ntotal_cache {5 * GIB}\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}"},
        ),
    ],
    ids=["2", "1"],
)
def test_what_the_containers_processes_hold_is_not_available_but_its_cached_files_are(container, enter):
    enter(*container)
    assert available_memory() == 5 * GIB


@pytest.mark.usefixtures("enter")
def test_without_cgroups_the_whole_host_is_used():
    assert (cgroups.usable_cores(), available_memory()) == (96, 1024 * GIB)
