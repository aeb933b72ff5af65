"""The number of cores available to this process, given its CPU affinity and cgroup quotas."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

# The files that hold the quota and the period, by the cgroup file system's type.
_QUOTA_FILE_NAMES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def get_core_count() -> int:
    """Return how many cores this process can use, by its CPU affinity and its cgroups' quotas."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    core_count = len(os.sched_getaffinity(0))
    return min(core_count, get_cpu_limit() or core_count)


@functools.cache
def get_cpu_limit(proc_directory: str = "/proc/self") -> int | None:
    """Return the smallest quota of this process's cgroups in cores, rounded up, or None."""
    limits = []
    with suppress(OSError):
        for directory, file_names in _find_cgroups(Path(proc_directory)):
            with suppress(OSError):  # The CPU controller is not enabled for this cgroup.
                contents = " ".join((directory / name).read_text() for name in file_names)
                quota, period = contents.split()
                if quota not in ("max", "-1"):
                    limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)


def _find_cgroups(proc_directory: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the directory and quota files of the process's cgroup and of each visible ancestor."""
    cgroup_paths = {}
    for line in _read_lines(proc_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePath(path)
    for line in _read_lines(proc_directory / "mountinfo"):
        fields = line.split(" ")
        mount_root, mount_point, file_system = fields[3], fields[4], fields[-3]
        cgroup_path = cgroup_paths.get(file_system)
        if cgroup_path is not None and cgroup_path.is_relative_to(mount_root):
            relative_path = cgroup_path.relative_to(mount_root)
            for ancestor in relative_path, *relative_path.parents:
                yield Path(mount_point, ancestor), _QUOTA_FILE_NAMES[file_system]


def _read_lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))
