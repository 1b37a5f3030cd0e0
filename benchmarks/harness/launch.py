"""Start one measurement in a fresh, pinned process, and watch it to its end."""

import os
import pickle
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from harness.environments import ffmpeg_folder
from harness.workload import BENCHMARKS

Task = Literal["check", "time", "check-and-time", "memory"]

GRACE_SECONDS = 180  # For imports, compilation and shutdown. A measurement that overruns it has hung.
POLL_SECONDS = 0.1


class MeasurementError(Exception):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


@dataclass(frozen=True)
class Job:
    python: Path
    workload: str
    contender: str
    data: Path
    cores: int


def launch(job: Job, task: Task, seconds: float) -> dict[str, Any]:
    """Return the measurement's figures, with `first_batch_seconds` and `peak_pss_mb` where they apply."""
    cpus = sorted(os.sched_getaffinity(0))[: job.cores]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "output"), "w+", errors="replace") as log:
        reply = Path(folder, "reply")
        arguments = [job.workload, job.contender, task, str(job.data), str(seconds), str(reply)]
        started_at = time.time()
        process = subprocess.Popen(
            [job.python, "-P", "-m", "harness.measure", *arguments],
            env=_variables(job.python),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
            preexec_fn=lambda: os.sched_setaffinity(0, cpus),
        )
        allowed = 3 * seconds + GRACE_SECONDS
        peak = _watch(process, allowed, sample=task == "memory")
        figures = pickle.loads(reply.read_bytes()) if reply.exists() else {}
        if process.returncode:
            log.seek(0)
            late = time.time() - started_at > allowed
            ending = "timed out" if late else f"exited with status {process.returncode}"
            raise MeasurementError(figures.get("error", ending), log.read()[-4000:])
    if "first_batch_at" in figures:
        figures["first_batch_seconds"] = figures.pop("first_batch_at") - started_at
    return {**figures, "peak_pss_mb": peak / 1e6}


def _variables(python: Path) -> dict[str, str]:
    variables = dict(os.environ)
    # Through the environment, so that a contender's workers can import the workload too.
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BENCHMARKS), variables.get("PYTHONPATH")]))
    if ffmpeg := ffmpeg_folder(python):
        folders = [str(ffmpeg), variables.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    # Without bytecode, the time to the first batch would be mostly the compiling of imports.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    return variables


def _watch(process: subprocess.Popen[bytes], seconds: float, sample: bool) -> int:
    """Wait for the process, killing it after `seconds`. Return its tree's peak PSS if asked to sample it."""
    peak, deadline = 0, time.monotonic() + seconds
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if sample:
                peak = max(peak, _tree_pss(process.pid))
            time.sleep(POLL_SECONDS)
    finally:
        if process.returncode != 0:
            # The whole group: workers that outlived a crash would slow the next contender.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return peak


def _tree_pss(pid: int) -> int:
    root, total = psutil.Process(pid), 0
    for member in [root, *root.children(recursive=True)]:
        with suppress(psutil.Error):  # It has exited since it was listed.
            total += member.memory_full_info().pss
    return total
