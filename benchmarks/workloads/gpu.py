"""The pusher and its kernels, each against the bare operation on the same GPU."""

import itertools
import time

import numpy as np
from harness import Workload, measure

from workloads import _augment, _photos
from workloads._augment import MEAN, STD

SHAPE = (256, 224, 224, 3)
STEP_IN_BATCHES = 1.5
LAUNCHES = 200

workload = Workload(
    "Batches of 256x224x224x3 uint8. `copy`: batches that lie ready on the host, through `to_device`, "
    "against copies queued back to back from pinned memory. `kernel`: bytes read and written by Normalize "
    "and ChannelsFirst, against a copy on the device. `wait`: the share of the time that the GPU idles, on "
    "`jpeg`, when each step takes 1.5 times a batch's production time and the host waits for it.",
    data=_photos.build,
    gpu=True,
)


def pixels(batches=1):
    return np.random.default_rng(0).integers(0, 256, (batches * SHAPE[0], *SHAPE[1:]), np.uint8)


def bare_copies(seconds):
    """Batches a second."""
    import cupy
    import cupyx

    host, device = cupyx.empty_pinned(SHAPE, np.uint8), cupy.empty(SHAPE, np.uint8)
    host[:] = pixels()
    stream, count, start = cupy.cuda.Stream(non_blocking=True), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for _ in range(50):
            device.set(host, stream)
        stream.synchronize()
        count += 50
    return count / (time.perf_counter() - start)


@workload.probe("copy", "% of a bare pinned copy")
def copy_share(_, seconds):
    import headrace as hr

    # Each batch is given many times, so that only the pusher is timed. A stage would copy it each time.
    batches = hr.Pipeline(pixels(8)).repeat().batch(SHAPE[0])
    pipe = batches.flat_map(lambda batch: [batch] * 2000, on="thread").to_device("cuda")
    with measure.opened(pipe) as batches:
        ours = measure.steady_rate(batches, seconds / 2) / SHAPE[0]
    return 100 * ours / bare_copies(seconds / 2)


def device_seconds(work):
    """The GPU's time for one call. The calls pile up behind a spin, so the host's time does not count."""
    import cupy

    work()
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    spin(0.5)
    start.record()
    for _ in range(LAUNCHES):
        work()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1000 / LAUNCHES


@workload.probe("kernel", "% of a device copy's bandwidth")
def kernel_share(_, seconds):
    import cupy

    from headrace import transforms as T
    from headrace.transforms.transform import fuse

    # Several inputs in turn, so that none is still in the GPU's cache.
    inputs = itertools.cycle(cupy.split(cupy.asarray(pixels(4)), 4))
    transforms, keys = [(T.Normalize(MEAN, STD), 0), (T.ChannelsFirst(), 0)], np.zeros(SHAPE[0], np.uint64)
    ours = 5 * np.prod(SHAPE) / device_seconds(lambda: fuse(transforms, next(inputs), keys))
    source = cupy.asarray(pixels(4))
    target = cupy.empty_like(source)
    bare = (
        2
        * source.nbytes
        / device_seconds(lambda: target.data.copy_from_device_async(source.data, source.nbytes))
    )
    return 100 * ours / bare


def spin(seconds):
    import cupy

    source = """extern "C" __global__ void spin(long long nanoseconds) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
    }"""
    cupy.RawKernel(source, "spin")((1,), (1,), (int(seconds * 1e9),))


@workload.probe("wait", "%")
def gpu_wait(root, seconds):
    import cupy

    with measure.opened(_augment.gpu_pipeline(root, SHAPE[0])) as batches:
        step_seconds = STEP_IN_BATCHES * SHAPE[0] / measure.steady_rate(batches, seconds / 2)
        steps = []
        for batch in itertools.islice(batches, max(round(seconds / step_seconds), 12)):
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            batch["image"].sum(axis=0)
            spin(step_seconds)
            end.record()
            end.synchronize()
            steps.append((start, end))
    steps = steps[len(steps) // 3 :]
    busy = sum(cupy.cuda.get_elapsed_time(*step) for step in steps)
    return 100 * (1 - busy / cupy.cuda.get_elapsed_time(steps[0][0], steps[-1][1]))
