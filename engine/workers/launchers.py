"""What the launcher and the container give this process: its rank, and its share of the CPUs."""

import math
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

# Each MPI's variables for the rank, the world size, and the number of ranks on this machine.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI.
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's numbers for a batch script and for salloc's shell are above it.
_CGROUPS = Path("/sys/fs/cgroup")


class World(NamedTuple):
    rank: int | None
    """None if the environment does not give it."""
    size: int
    here: int
    """How many ranks share this machine."""


def world() -> World:
    """Ask torch.distributed, then RANK and WORLD_SIZE, then mpirun or srun, then Lightning's launcher."""
    outer = _mpirun() or _srun() or World(0, 1, 1)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    else:
        rank, size = _number("RANK"), _number("WORLD_SIZE") or outer.size
    # If the sizes differ, each task of mpirun or srun has started ranks of its own, or works alone.
    inner = outer if size == outer.size else World(0, 1, outer.here) if size == 1 else _lightning(size)
    return World(inner.rank if rank is None else rank, size, _number("LOCAL_WORLD_SIZE") or inner.here)


def _mpirun() -> World | None:
    """This comes before srun: mpirun starts its daemons with srun, and ranks inherit those variables."""
    for rank, size_name, here_name in _MPI:
        size, here = _number(size_name), _number(here_name)
        if size and (here or size != _number("SLURM_STEP_NUM_TASKS")):  # Otherwise srun set the size.
            return World(_number(rank), size, here or 1)
    return None


def _srun() -> World | None:
    """Only a job step has several tasks. A batch script or salloc's shell has SLURM_NTASKS, but is one."""
    rank, step = _number("SLURM_PROCID"), _number("SLURM_STEP_ID")
    size = _number("SLURM_STEP_NUM_TASKS")
    if size is None and (rank or step is not None):
        size = _number("SLURM_NTASKS")
    if not size or size == 1 or not 0 <= (step or 0) < _FIRST_SPECIAL_STEP:
        return None
    if rank == 0 and "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_JOB_NAME") != "interactive":
        # Under `srun --pty bash`, only the task with the terminal survives. With no terminal, the rank is
        # unknown: the shell may have detached this program, or started a new step.
        return None if any(map(os.isatty, range(3))) else World(None, size, 1)
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)  # Such as "4(x2),3".
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return World(rank, size, counts[node] if node < len(counts) else 1)


def _lightning(size: int) -> World:
    """Lightning sets LOCAL_RANK, NODE_RANK and WORLD_SIZE, but not RANK or the ranks on a node."""
    local, node, here = _number("LOCAL_RANK"), _number("NODE_RANK"), _number("LOCAL_WORLD_SIZE")
    if local is None or "RANK" in os.environ:
        return World(None, size, 1)
    rank = None if node is None or (node and not here) else node * (here or 0) + local
    # `here` only sets a worker count, so guess: one rank for each GPU, or as few nodes as possible.
    cuda, most = sys.modules.get("torch.cuda"), max(size // ((node or 0) + 1), 1)
    gpus = cuda.device_count() if cuda is not None and cuda.is_initialized() else most
    return World(rank, size, min(max(gpus, local + 1), most))


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not re.fullmatch(r"-?\d+", text):
        raise ValueError(f"the environment variable {name} must be a whole number, not {text!r}")
    return int(text) if text else None


def usable_cpus() -> int:
    """The CPUs in this process's affinity, limited by any cgroup quota and by this rank's share."""
    machine = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else machine
    ranks = max(world().here, 1)
    # A launcher may have given each rank CPUs of its own already. If so, they are not divided again.
    share = affinity if affinity * ranks <= machine else affinity / ranks
    return max(int(min(share, _quota() / ranks + 0.5)), 1)


def _quota() -> float:
    """The lowest CPU quota of this process's cgroup and its ancestors, under cgroups v1 or v2."""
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
    """The folders of a cgroup and its ancestors. In a container, the mount starts part of the way down."""
    names = Path(group).parts[1:]
    while names and not os.path.isdir(mount.joinpath(*names)):
        names = names[1:]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
