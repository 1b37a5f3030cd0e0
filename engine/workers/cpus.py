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
    own = _read(Path("/proc/self/cgroup"))
    group = Path(next((line.removeprefix("0::/") for line in own if line.startswith("0::/")), ""))
    limits = [_read(_CGROUPS / folder / "cpu.max") for folder in (group, *group.parents)]
    limits.append(_read(_CGROUPS / "cpu/cpu.cfs_quota_us") + _read(_CGROUPS / "cpu/cpu.cfs_period_us"))
    quotas = (int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit())
    return min(quotas, default=math.inf)


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
