"""What a loader costs for each item when the work costs nothing."""

import itertools

import numpy as np
from harness import Workload

from workloads import _loaders

ITEMS = range(2**20)
BATCH = 256


def identity(item):
    return item


def check(_, output):
    batches = output.reshape(2, BATCH)  # Some peers deliver whole batches in the order they finish.
    assert batches[0, 0] != batches[1, 0], "a batch came twice"
    np.testing.assert_array_equal(batches, batches[:, :1] // BATCH * BATCH + np.arange(BATCH), strict=True)


workload = Workload("An identity Python function on integers, batch 256.", check)


@workload.headrace
def headrace(_):
    import headrace as hr

    return hr.Pipeline(ITEMS).map(identity).batch(BATCH).repeat()


@workload.peer("torch")
def torch_workers(_):
    return _loaders.torch_loader(identity, ITEMS, BATCH)


# With no work to share out, these two can be faster in the consumer's own thread than with workers.
@workload.peer("torch-inline", environment="torch")
def torch_inline(_):
    return _loaders.torch_loader(identity, ITEMS, BATCH, processes=False)


@workload.peer("grain-inline", environment="grain")
def grain_inline(_):
    return _loaders.grain_loader(identity, ITEMS, BATCH, processes=False)


@workload.peer("grain")
def grain_workers(_):
    return _loaders.grain_loader(identity, ITEMS, BATCH)


@workload.peer("tf.data")
def tf_data(_):
    return _loaders.tf_loader(identity, len(ITEMS), BATCH, "int64")


@workload.peer("spdl")
def spdl(_):
    return _loaders.spdl_loader(identity, ITEMS, BATCH, processes=False)


@workload.limit
def limit(_):
    for start in itertools.cycle(ITEMS[::BATCH]):
        yield np.fromiter(map(identity, ITEMS[start : start + BATCH]), np.int64, BATCH)
