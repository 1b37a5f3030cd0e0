"""What a batch of `jpeg` costs the event loop, which is one thread however many cores it feeds."""

import asyncio
import time

from harness import Workload, cores

from workloads import _photos, jpeg

MANY = 16

workload = Workload(
    "CPU time for each batch of 64 on the `jpeg` pipeline, under `async for`. `loop`: of the loop's thread. "
    "`parent`: of all the threads in its process, which at worst share one GIL; with 16 workers the decoding "
    "is in other processes. To get the cores that either could feed, divide a core's time for a batch "
    "(64,000 ms x cores / the rate of `jpeg`) by it.",
    data=_photos.build,
    group="varied",
)


async def batch_ms(root, seconds, workers, clock):
    async def take(run, least):
        """At least so many batches, and for at least `seconds`. Return how many."""
        count, end = 0, time.perf_counter() + seconds
        while count < least or time.perf_counter() < end:
            await anext(run)
            count += 1
        return count

    async with jpeg.headrace(root).open(workers=workers) as run:
        await anext(run)
        await take(run, 3 * workers)  # Until every worker has started, and the chunks have grown.
        start = clock()
        count = await take(run, 3 * workers)
        return 1000 * (clock() - start) / count


def probe(name, workers, clock):
    @workload.probe(name, "ms a batch")
    def measure(root, seconds):
        return asyncio.run(batch_ms(root, seconds, workers or cores(), clock))


probe("loop", None, time.thread_time)
probe(f"loop-{MANY}-workers", MANY, time.thread_time)
probe(f"parent-{MANY}-workers", MANY, time.process_time)
