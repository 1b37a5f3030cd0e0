"""The example service under load: does it still answer while a producer pushes as fast as it can?"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from harness import Workload

SERVICE = Path(__file__).resolve().parents[2] / "examples" / "training_service"
PAUSE_SECONDS = 0.005
WARM_ROLLOUTS = 320

workload = Workload(
    "`examples/training_service` with its reward server and one producer, all on the same cores. Another "
    "process asks for `/health` over one connection, with 5 ms between an answer and the next request. "
    "`health`: the time to the answer. `trained`: the rollouts trained on meanwhile."
)


@contextmanager
def started(log, *arguments):
    with open(log, "w") as file, subprocess.Popen([sys.executable, *arguments], stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def address(process, log):
    while not (found := re.search(r"running on (\S+)", log.read_text())):
        assert process.poll() is None, f"it did not start: {log.read_text()}"
        time.sleep(0.05)
    return found[1]


@contextmanager
def serving():
    import httpx

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def serve(name, *arguments):
            log = Path(folder, name)
            return address(stack.enter_context(started(log, *arguments)), log)

        rewards = serve("rewards", SERVICE / "rewards.py", "0")
        service = serve("service", SERVICE, folder, "--port=0", f"--rewards={rewards}/score")
        stack.enter_context(started(Path(folder, "producer"), SERVICE / "producer.py", service))
        yield stack.enter_context(httpx.Client(base_url=service, timeout=60, trust_env=False))


def trained_so_far(http):
    return float(re.findall(r'outcome="trained"} (\S+)', http.get("/metrics").raise_for_status().text)[0])


def under_load(seconds):
    """The health route's milliseconds at p99, and the rollouts trained on a second."""
    with serving() as http:
        while (first := trained_so_far(http)) < WARM_ROLLOUTS:
            time.sleep(0.05)
        waits, start = [], time.perf_counter()
        while (asked := time.perf_counter()) < start + seconds:
            http.get("/health").raise_for_status()
            waits.append(time.perf_counter() - asked)
            time.sleep(PAUSE_SECONDS)
        return 1000 * np.percentile(waits, 99), (trained_so_far(http) - first) / (time.perf_counter() - start)


@workload.probe("health", "ms at p99")
def health(_, seconds):
    return under_load(seconds)[0]


@workload.probe("trained", "items/s")
def trained(_, seconds):
    return under_load(seconds)[1]
