"""What a batch of `jpeg` costs the event loop, which is one thread however many cores it feeds."""

import asyncio
import time

from harness import Workload, cores

from workloads import _augment, _photos

workload = Workload(
    "CPU time for each batch of 64 on the `jpeg` pipeline, under `async for`, with the decoding on threads "
    "or in processes. `loop`: of the loop's thread. `parent`: of all the threads in its process, which at "
    "worst share one GIL. `parent-one-trip` has batches of 32, which like those of a large machine each "
    "make one trip to a worker. To get the cores that one could feed, divide a core's time for a batch "
    "(64,000 ms x cores / the rate of `jpeg`) by it.",
    data=_photos.build,
    group="varied",
)


async def batch_ms(pipe, seconds, clock):
    async def take(run):
        """A few batches for each worker, and for at least `seconds`. Return how many."""
        count, end = 0, time.perf_counter() + seconds
        while count < 3 * cores() or time.perf_counter() < end:
            await anext(run)
            count += 1
        return count

    async with pipe.open() as run:
        await anext(run)
        await take(run)  # Until every worker has started, and the chunks have grown.
        start = clock()
        count = await take(run)
        return 1000 * (clock() - start) / count


def probe(name, on, clock, batch=_augment.BATCH):
    @workload.probe(name, "ms a batch")
    def measure(root, seconds):
        return asyncio.run(batch_ms(_augment.pipeline(root, False, batch, on), seconds, clock))


probe("loop-threads", "thread", time.thread_time)
probe("loop-processes", "process", time.thread_time)
probe("parent-processes", "process", time.process_time)
probe("parent-one-trip", "process", time.process_time, batch=32)
