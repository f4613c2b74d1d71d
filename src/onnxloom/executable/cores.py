"""How many cores the process may use. A container sees all of its host's, and is paused when it passes its quota."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_cores() -> int:
    cores = visible_cores()
    return min(cores, cpu_quota() or cores)


@cache
def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The lowest quota of the process's control group and those above it, rounded up to whole cores."""
    quotas = []
    with suppress(OSError, ValueError):
        for folder, version in _control_groups(process):
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            # A group without the controller has no such files, and one without a quota says "max" or -1.
            with suppress(OSError, ValueError):
                time, period = (int(word) for name in files for word in (folder / name).read_bytes().split())
                if time > 0:
                    quotas.append(-(-time // period))
    return min(quotas, default=None)


def _control_groups(process: Path) -> Iterator[tuple[Path, int]]:
    """The folders of the groups that limit the process's time, each with its version of cgroups."""
    groups = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups[2] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups[1] = PurePosixPath(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, file_system = line.partition(" - ")
        if file_system.startswith("cgroup2 "):
            version = 2
        elif file_system.startswith("cgroup ") and "cpu" in file_system.split()[-1].split(","):
            version = 1
        else:
            continue
        # A container mounts only its own part of the hierarchy.
        root, mount_point = mount.split()[3:5]
        if version in groups and groups[version].is_relative_to(root):
            group = groups[version].relative_to(root)
            yield from ((Path(mount_point, level), version) for level in (group, *group.parents))
