"""The CPU limit comes from the smallest quota of a process's cgroup and its ancestors."""

import pytest

from tfqueues._utils.cpu_quota import get_cpu_limit

PERIOD = {"cpu.cfs_period_us": "100000", "pod/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "mount_root", "files", "expected"),
    [
        ("0::/", "/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", "/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", "/", {"pod/cpu.max": "300 100", "pod/job/cpu.max": "800 100"}, 3),
        ("0::/pod/job", "/", {"pod/cpu.max": "max 100", "pod/job/cpu.max": "10 100"}, 1),
        ("0::/pod", "/", {"other/cpu.max": "100 100"}, None),
        (
            "2:cpu,cpuacct:/pod",
            "/",
            {"cpu.cfs_quota_us": "-1", "pod/cpu.cfs_quota_us": "400000"},
            4,
        ),
        ("2:cpu:/docker/a\n1:cpuset:/", "/docker/a", {"cpu.cfs_quota_us": "200000"}, 2),
        ("2:cpu:/", "/", {"cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_cpu_limit_is_smallest_quota(tmp_path, membership, mount_root, files, expected):
    mount_point = tmp_path / "mount"
    for name, contents in (PERIOD | files).items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{contents}\n")
    file_system = "cgroup2" if membership.startswith("0::") else "cgroup"
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"2 1 0:3 {mount_root} {mount_point} rw shared:4 - {file_system} cgroup rw\n"
    )
    assert get_cpu_limit(str(tmp_path)) == expected


def test_cpu_limit_is_none_without_cgroups(tmp_path):
    assert get_cpu_limit(str(tmp_path)) is None
