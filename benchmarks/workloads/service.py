"""The example service under load: does it still answer while a job takes every core?"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import Workload

from workloads import _photos

SERVICE = Path(__file__).resolve().parents[2] / "examples" / "training_service"
PAUSE_SECONDS = 0.005
WARM_STEPS = 10

workload = Workload(
    "`examples/training_service` under uvicorn, with a job that trains flat out on the `jpeg` pipeline. "
    "Another process, on the same cores, asks for `/health` over one connection, with 5 ms between an answer "
    "and the next request. `health`: the time to the answer. `job`: the job's rate meanwhile.",
    data=_photos.build,
)


@contextmanager
def serving(data):
    import httpx

    with tempfile.TemporaryDirectory() as state:
        command = [sys.executable, SERVICE, data, state, "--port=0"]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                log = ""
                while not (address := re.search(r"running on (\S+)", log)):
                    log += (line := server.stderr.readline())
                    assert line, f"the service did not start: {log}"
                with httpx.Client(base_url=address[1], timeout=60, trust_env=False) as http:
                    yield http
            finally:
                server.terminate()
                server.communicate()


def progress(http):
    job = http.get("/jobs/jpeg").raise_for_status().json()
    assert job["status"] == "running", job["error"]
    return job


def under_load(root, seconds):
    """The health route's milliseconds at p99, and the job's images a second."""
    with serving(root) as http:
        http.put("/jobs/jpeg", json={"folder": "."}).raise_for_status()
        while (first := progress(http))["steps"] < WARM_STEPS:
            time.sleep(0.05)
        waits, start = [], time.perf_counter()
        while (asked := time.perf_counter()) < start + seconds:
            http.get("/health").raise_for_status()
            waits.append(time.perf_counter() - asked)
            time.sleep(PAUSE_SECONDS)
        images = progress(http)["samples"] - first["samples"]
        return 1000 * np.percentile(waits, 99), images / (time.perf_counter() - start)


@workload.probe("health", "ms at p99")
def health(root, seconds):
    return under_load(root, seconds)[0]


@workload.probe("job", "items/s")
def job(root, seconds):
    return under_load(root, seconds)[1]
