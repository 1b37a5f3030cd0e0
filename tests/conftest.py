import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from watching import eventually, marker, marks

import headrace as hr

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests run side by side, so the idle threads of the programs that they start must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Containers often set this, and then each of the hundreds of processes would compile headrace again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Kernels are slow to compile, so every process and every run shares them, whatever its XDG_CACHE_HOME.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "numba"))
# A shell's background jobs ignore Ctrl-C, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """With torch imported or kernels compiled, each full collection would stop every thread for long."""
    gc.collect()
    gc.freeze()


def escaped(value):
    if isinstance(value, dict):
        return {name: escaped(field) for name, field in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(escaped, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    """xdist breaks down on a report that shows a file name which is not UTF-8."""
    return escaped((yield))


@pytest.fixture(scope="session")
def pool(cache_home):
    """Workers, for tests that are not about starting them."""
    with hr.Pool(2) as pool:
        yield pool


@pytest.fixture
def ready_pool(pool, tmp_path_factory):
    """The same, once both are at work. One that is still starting would count as idle, or hold up a run."""
    mark = marker(folder := tmp_path_factory.mktemp("workers"))

    def meet(_):
        mark(os.getpid())
        eventually(lambda: len(marks(folder)) >= 2)

    list(hr.Pipeline(range(8)).map(meet).open(workers=pool))
    return pool


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Indexes go here, and not among the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
