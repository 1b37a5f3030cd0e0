"""A function that holds the GIL and returns a large array: it needs processes, and a cheap way back."""

import itertools

import numpy as np
from harness import Workload

from workloads import _loaders

ITEMS = range(2**13)
BATCH = 64
SHAPE = (3, 224, 224)


def work(index):
    total = 0
    for step in range(30_000):
        total += step * step
    image = np.full(SHAPE, (total + index) % 251, np.uint8)
    image[0, 0, :2] = divmod(index, 256)  # So that the check can tell the samples apart, in any order.
    return image


def check(_, output):
    indices = [256 * int(high) + int(low) for high, low in output[:, 0, 0, :2]]
    assert len(set(indices)) == 2 * BATCH, f"{len(set(indices))} distinct samples in two batches"
    np.testing.assert_array_equal(output, np.stack([work(index) for index in indices]), strict=True)


workload = Workload(
    "A pure-Python function (30,000 multiply-adds) that returns a 3x224x224 uint8 array, batch 64.", check
)


@workload.headrace
def headrace(_):
    import headrace as hr

    return hr.Pipeline(ITEMS).map(work).batch(BATCH).repeat()


@workload.variant("hr.DataLoader")
def dataloader(_):
    return _loaders.torch_loader(work, ITEMS, BATCH, ours=True)


@workload.variant("hr.DataLoader-inline")
def dataloader_inline(_):
    return _loaders.torch_loader(work, ITEMS, BATCH, processes=False, ours=True)


@workload.peer("grain")
def grain(_):
    return _loaders.grain_loader(work, ITEMS, BATCH)


@workload.peer("torch")
def torch(_):
    return _loaders.torch_loader(work, ITEMS, BATCH)


@workload.peer("torch-inline", environment="torch")
def torch_inline(_):
    return _loaders.torch_loader(work, ITEMS, BATCH, processes=False)


@workload.peer("tf.data")
def tf_data(_):
    return _loaders.tf_loader(work, len(ITEMS), BATCH, "uint8")


@workload.peer("spdl")
def spdl(_):
    return _loaders.spdl_loader(work, ITEMS, BATCH)


@workload.limit
def limit(_):
    batch = np.empty((BATCH, *SHAPE), np.uint8)
    for start in itertools.cycle(ITEMS[::BATCH]):
        for row in range(BATCH):
            batch[row] = work(start + row)
        yield batch
