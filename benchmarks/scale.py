"""The costs behind docs/scaling.md: the loop's for a chunk and a batch, and a source's for a record.

They are CPU time and bytes, so other work on the machine changes them little. With `--ray`, it measures
the loop with Ray's actors in place of worker processes.
"""

import asyncio
import gc
import io
import json
import os
import sys
import tarfile
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from workloads.ray import cluster

import headrace as hr
from headrace import formats

SECONDS = 6


def nap(_):
    time.sleep(0.007)  # So that a chunk has a few samples, whatever else the cores are doing.
    return np.zeros(4096, np.uint8)


async def loop_cost(batch, on):
    """CPU seconds of the loop and of this whole process, and the chunks and batches that they went on."""
    pipe = hr.Pipeline(range(10**9)).shuffle().shard(0, 1024).map(nap, on=on).batch(batch)

    async def measure(**options):
        async with pipe.open(workers=8, **options) as run:
            marks, batches, warm = [], 0, time.monotonic() + SECONDS
            async for _ in run:
                batches += 1
                if time.monotonic() > warm:
                    marks.append((time.thread_time(), time.process_time(), batches))
                    if len(marks) == 2:
                        return np.subtract(*marks[::-1])
                    warm = time.monotonic() + SECONDS

    # Only a trace counts chunks, but writing it is work for the loop, so it has a run of its own.
    with tempfile.NamedTemporaryFile("r") as trace:
        await measure(trace=trace.name)
        sizes = [span["args"]["items"] for span in json.load(trace) if span["name"] == "batcher(stack)"]
    loop, process, batches = await measure()
    return loop, process, batches * batch / np.mean(sizes[len(sizes) // 2 :]), batches


def loop_costs(on):
    """Runs with many chunks to a batch and many batches to a chunk tell the two costs apart."""
    runs = np.array([asyncio.run(loop_cost(batch, on)) for batch in (1, 256)])
    for name, costs in zip(("Loop", "Process"), np.linalg.solve(runs[:, 2:], runs[:, :2]).T, strict=True):
        print(f"{name}: {costs[0] * 1e6:.0f} us a chunk, {costs[1] * 1e6:.0f} us a batch")


def tfrecord(folder, count):
    with formats.TFRecordWriter(folder / "data") as writer:
        for _ in range(count):
            writer.write(bytes(100))
    return lambda: formats.TFRecord(folder / "data")


def text_lines(folder, count):
    (folder / "data").write_text(f"{'x' * 99}\n" * count)
    return lambda: formats.TextLines(folder / "data")


def tar(folder, count):
    with tarfile.open(folder / "data", "w") as archive:
        for index in range(count):
            (member := tarfile.TarInfo(f"{index:09}.jpg")).size = 100
            archive.addfile(member, io.BytesIO(bytes(100)))
    return lambda: formats.Tar(folder / "data")


def datums(folder, count):
    with formats.DatumWriter(folder / "data") as writer:
        for _ in range(count):
            writer.write(np.zeros((10, 10, 1), np.uint8), 0)
    return lambda: formats.Datums(folder / "data")


def fixed_length(folder, count):
    (folder / "data").write_bytes(bytes(100 * count))
    return lambda: formats.FixedLength(folder / "data", 100)


def hdf5(folder, count):
    import h5py

    with h5py.File(folder / "data", "w") as file:
        file["x"] = np.zeros((count, 100), np.uint8)
    return lambda: formats.HDF5(folder / "data", "x")


def names(count):
    return (f"n{index // 1000:08}/{index:016}.jpg" for index in range(count))  # 30 characters.


def image_list(folder, count):
    image_folder(folder, count)
    (folder / "data").write_text("".join(f"{name} 1\n" for name in names(count)))
    return lambda: formats.ImageList(folder / "data")


def image_folder(folder, count):
    for name in names(count):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return lambda: formats.ImageFolder(folder)


def files(folder, count):
    image_folder(folder, count)
    return lambda: formats.Files(folder)


def start_up(make):
    """What a rank does before it can shuffle: the source, and the CPU seconds."""
    started, source = time.process_time(), make()
    len(source), source.fingerprint()
    return source, time.process_time() - started


def index_cost(write, count):
    """CPU seconds at a first start and at a later one, and bytes kept and at the peak."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "data")).mkdir()
        make, first = write(folder, count), []
        for turn in range(3):
            os.environ["XDG_CACHE_HOME"] = f"{scratch}/{turn}"
            first.append(start_up(make)[1])
        later = min(start_up(make)[1] for _ in range(3))
        tracemalloc.start()
        source, _ = start_up(make)
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(source) == count
        return np.array([min(first), later, kept, peak])


def index_costs():
    print(f"{'For a record':<14}{'first us':>10}{'later us':>10}{'kept B':>10}{'peak B':>10}")
    for write in (fixed_length, hdf5, tfrecord, text_lines, tar, datums, image_list, image_folder, files):
        count = 20_000 if write in (tar, datums) else 200_000
        # The difference between two sizes leaves out what does not grow.
        costs = (index_cost(write, 2 * count) - index_cost(write, count)) / count * [1e6, 1e6, 1, 1]
        print(f"{write.__name__:<14}", *(f"{abs(cost):9.2f}" for cost in costs), flush=True)


if __name__ == "__main__":
    if "--ray" in sys.argv:
        with cluster():
            loop_costs("ray")
    else:
        loop_costs("process")
        index_costs()
