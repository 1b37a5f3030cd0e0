"""Uneven work: a slow sample must not leave the other workers idle."""

import random

import numpy as np
from harness import Workload

from workloads import _loaders

ITEMS = range(6400)
BATCH = 64
STEPS = 5000
# One in each hundred, at a random place in it, so that every timed window holds the same share of them.
SLOW = frozenset(start + random.Random(start).randrange(100) for start in ITEMS[::100])


def work(index):
    total = 0
    for step in range(100 * STEPS if index in SLOW else STEPS):
        total += step * step
    return np.array([index, total])


def check(_, output):
    indices = output[:, 0].tolist()
    assert len(set(indices)) == 2 * BATCH, f"{len(set(indices))} distinct samples in two batches"
    np.testing.assert_array_equal(output, np.stack([work(index) for index in indices]), strict=True)


workload = Workload(
    "A pure-Python function of 5,000 multiply-adds, and 100 times as many for one sample in a hundred, batch "
    "64. torch delivers batches in the order they finish.",
    check,
    group="varied",
)


@workload.headrace
def headrace(_):
    import headrace as hr

    return hr.Pipeline(ITEMS).map(work).batch(BATCH).repeat()


workload.peer("torch")(lambda _: _loaders.torch_loader(work, ITEMS, BATCH, in_order=False))
workload.peer("grain")(lambda _: _loaders.grain_loader(work, ITEMS, BATCH))
workload.peer("spdl")(lambda _: _loaders.spdl_loader(work, ITEMS, BATCH))
