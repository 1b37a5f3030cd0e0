"""How many CPUs this process may use."""

import math
import os
import sys
from pathlib import Path

from headrace.workers.launchers import world

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """The affinity, cut to any cgroup quota, and to this rank's share of the machine."""
    machine = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else machine
    ranks = max(world().here, 1)
    # A launcher may have given each rank CPUs of its own already. If so, they are not divided again.
    share = affinity if affinity * ranks <= machine else affinity / ranks
    return max(int(min(share, _quota() / ranks + 0.5)), 1)


def _quota() -> float:
    """The lowest of this process's cgroup and those above it, in either version of cgroups."""
    limits = []
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            limits += [_read(folder / "cpu.max") for folder in _folders(_CGROUPS, group)]
        elif "cpu" in controllers.split(","):
            limits += [
                _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
                for name in {"cpu", controllers}
                for folder in _folders(_CGROUPS / name, group)
            ]
    pairs = (pair for pair in map(str.split, limits) if len(pair) == 2 and pair[0].isdigit())
    return min((int(quota) / int(period) for quota, period in pairs), default=math.inf)


def _folders(mount: Path, group: str) -> list[Path]:
    """A group's, and those above it. A container's mount starts at its own group, part of the way down."""
    names = Path(group).parts[1:]
    while names and not os.path.isdir(mount.joinpath(*names)):
        names = names[1:]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
