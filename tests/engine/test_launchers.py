"""The rank and the default worker count under srun, mpirun, torchrun and Lightning's launcher."""

import os

import pytest
from running import collect

import headrace as hr

JOB = "SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=4 SLURM_PROCID=0"
STEP = "SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
SHELL = f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=4000 SLURM_JOB_NAME=bash"


@pytest.fixture
def launch(monkeypatch):
    def launch(variables):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "PMI_", "OMPI_", "MV2_")) or name.endswith(("RANK", "WORLD_SIZE")):
                monkeypatch.delenv(name)
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))

    return launch


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        (f"{STEP} SLURM_PROCID=2", 2, 4),
        (f"{STEP} SLURM_PROCID=2 WORLD_SIZE=4", 2, 4),
        (f"{STEP} SLURM_PROCID=2 PMI_RANK=2 PMI_SIZE=4", 2, 4),
        (f"{SHELL} SLURM_JOB_NAME=interactive", 0, 4),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", 1, 3),
        ("PMI_RANK=1 PMI_SIZE=3", 1, 3),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=3", 1, 3),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=3", 1, 3),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=6 LOCAL_WORLD_SIZE=3", 4, 6),
        pytest.param(JOB, 0, 1, id="sbatch"),
        pytest.param(f"{JOB} SLURM_STEP_ID=4294967290", 0, 1, id="salloc"),
        pytest.param(f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", 0, 1, id="srun -n1"),
        pytest.param(f"{STEP} SLURM_PROCID=2 WORLD_SIZE=1", 0, 1, id="independent tasks"),
        pytest.param(f"{STEP} SLURM_PROCID=1 RANK=5 WORLD_SIZE=8", 5, 8, id="torchrun under srun"),
        pytest.param(f"{STEP} SLURM_PROCID=1 PMI_RANK=5 PMI_SIZE=8", 5, 8, id="mpirun in a job"),
        pytest.param(f"{JOB} LOCAL_RANK=2 NODE_RANK=0 WORLD_SIZE=3", 2, 3, id="Lightning in a job"),
    ],
)
def test_shard_follows_the_launcher(launch, variables, rank, size):
    launch(variables)
    assert collect(hr.Pipeline(range(24)).shard()) == list(range(rank, 24, size))


@pytest.mark.parametrize(
    "variables",
    [
        "WORLD_SIZE=4",
        "WORLD_SIZE=4 LOCAL_RANK=1",
        "WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1",
        f"{STEP} SLURM_PROCID=1 WORLD_SIZE=8",
    ],
)
def test_ranks_with_no_rank_are_refused_unless_it_is_given(launch, variables):
    launch(variables)
    with pytest.raises(ValueError, match=r"does not say which.*RANK"):
        collect(hr.Pipeline(range(8)).shard())
    assert collect(hr.Pipeline(range(8)).shard(0, 1)) == list(range(8))
    assert collect(hr.Pipeline(range(8)).shard(3))[0] == 3


def test_a_shell_that_srun_started_is_one_process(launch, monkeypatch):
    launch(SHELL)
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert collect(hr.Pipeline(range(8)).shard()) == list(range(8))
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(ValueError, match="WORLD_SIZE=1"):
        collect(hr.Pipeline(range(8)).shard())


@pytest.mark.parametrize(
    ("variables", "here"),
    [
        (JOB, 1),
        (f"{STEP} SLURM_PROCID=0 SLURM_NODEID=1 SLURM_STEP_TASKS_PER_NODE=2(x2),1", 2),
        (f"{STEP} SLURM_PROCID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),1", 1),
        (f"{STEP} SLURM_PROCID=0 SLURM_STEP_TASKS_PER_NODE=4 WORLD_SIZE=1", 4),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", 4),
        ("PMI_RANK=1 PMI_SIZE=8 MPI_LOCALNRANKS=2", 2),
        ("LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=4", 2),
    ],
)
def test_the_ranks_of_a_machine_share_its_cpus(launch, monkeypatch, variables, here):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    launch(f"LOCAL_WORLD_SIZE={here}")
    expected = hr.Pool().workers
    launch(variables)
    assert hr.Pool().workers == expected
