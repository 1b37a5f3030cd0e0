"""What headrace costs its caller on the `jpeg` pipeline: loop lag, waiting and start-up."""

import asyncio
import subprocess
import sys
import time

import numpy as np
from harness import Workload, measure

from workloads import _photos
from workloads._augment import BATCH
from workloads.jpeg import headrace as pipeline

HEARTBEAT_SECONDS = 0.001
STEP_IN_BATCHES = 1.5

workload = Workload(
    "On the `jpeg` pipeline. `heartbeat`: how late a 1 ms sleep on the caller's loop wakes while batches are "
    "taken flat out. `wait`: the share of its time that a consumer waits for batches when each of its steps "
    "blocks for 1.5 times a batch's production time. `import`: `import headrace`. `first-batch`: from the "
    "start of the process, with warm caches.",
    data=_photos.build,
)


async def heartbeat_lag(root, seconds):
    async def beat():
        lags, end = [], time.perf_counter() + seconds
        while (before := time.perf_counter()) < end:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            lags.append(time.perf_counter() - before - HEARTBEAT_SECONDS)
        return 1000 * np.percentile(lags, 99)

    heartbeat = None
    async with pipeline(root).open() as run:
        async for _ in run:
            heartbeat = heartbeat or asyncio.create_task(beat())
            if heartbeat.done():
                return heartbeat.result()


@workload.probe("heartbeat-asyncio", "ms at p99")
def heartbeat_asyncio(root, seconds):
    return asyncio.run(heartbeat_lag(root, seconds))


@workload.probe("heartbeat-uvloop", "ms at p99")
def heartbeat_uvloop(root, seconds):
    import uvloop

    return uvloop.run(heartbeat_lag(root, seconds))


class BlockingConsumer:
    """A training step that holds its thread but not a core, as one that waits for a GPU does."""

    def __init__(self, root, seconds):
        with measure.opened(pipeline(root)) as batches:
            self.step_seconds = STEP_IN_BATCHES * BATCH / measure.steady_rate(batches, seconds / 2)
        # The first third of the steps is the warm-up.
        self.count = max(6, round(1.5 * seconds / self.step_seconds))
        self.steps = []

    def step(self):
        """Block for one step, and return whether it was the last."""
        start = time.perf_counter()
        time.sleep(self.step_seconds)
        self.steps.append((start, time.perf_counter()))
        return len(self.steps) == self.count

    def percent_waiting(self):
        starts, ends = np.transpose(self.steps[self.count // 3 :])
        return 100 * (starts[1:] - ends[:-1]).sum() / (ends[-1] - ends[0])


@workload.probe("wait-for", "%")
def wait_for(root, seconds):
    consumer = BlockingConsumer(root, seconds)
    for _ in pipeline(root):
        if consumer.step():
            return consumer.percent_waiting()


@workload.probe("wait-async-for", "%")
def wait_async_for(root, seconds):
    consumer = BlockingConsumer(root, seconds)

    async def consume():
        async with pipeline(root).open() as run:
            async for _ in run:
                if consumer.step():
                    return consumer.percent_waiting()

    return asyncio.run(consume())


def printed_by(program, *arguments):
    """Run a program in a new interpreter: this one has already imported NumPy and more."""
    return float(subprocess.check_output([sys.executable, "-P", "-c", program, *arguments]))


@workload.probe("import", "s")
def import_seconds(root, seconds):
    return printed_by("import time; start = time.time(); import headrace; print(time.time() - start)")


FIRST_BATCH = """
import sys, time
from workloads.jpeg import headrace as pipeline
for batch in pipeline(sys.argv[1]):
    print(time.time())
    break
"""


@workload.probe("first-batch", "s")
def first_batch_seconds(root, seconds):
    start = time.time()
    return printed_by(FIRST_BATCH, root) - start
