"""Examples with many small features, as in a table, where any cost for each column shows."""

from functools import partial

import numpy as np
from harness import Workload

from workloads import _examples, _loaders
from workloads._examples import BATCH

COLUMNS = {
    "id": ("int64", ()),
    **{f"category_{number}": ("int64", ()) for number in range(24)},
    **{f"measure_{number}": ("float32", ()) for number in range(20)},
    **{f"embedding_{number}": ("float32", (8,)) for number in range(5)},
}


def features(number):
    rng = np.random.default_rng(number)
    row = {name: np.array(100_000 * rng.random(shape), dtype) for name, (dtype, shape) in COLUMNS.items()}
    return row | {"id": np.array(number)}


def check(_, output):
    rows = [features(number) for number in output["id"].tolist()]
    assert len(set(output["id"].tolist())) == 2 * BATCH, "two batches are not 512 distinct rows"
    for name, expected in _loaders.stack(rows).items():
        np.testing.assert_array_equal(output[name], expected, name, strict=True)


workload = Workload(
    "Examples of 50 features (25 integers, 20 floats, 5 vectors of 8 floats) in 4 files: parse, batch 256.",
    check,
    data=partial(_examples.build, "examples-wide", features),
    group="varied",
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats

    wanted = {name: formats.Fixed(dtype, shape) for name, (dtype, shape) in COLUMNS.items()}
    return hr.Pipeline(formats.TFRecord(root / "*.tfrecord", wanted)).batch(BATCH).repeat()


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    wanted = {name: tf.io.FixedLenFeature(shape, dtype) for name, (dtype, shape) in COLUMNS.items()}

    def batches(records):
        return records.batch(8 * BATCH).map(lambda some: tf.io.parse_example(some, wanted)).rebatch(BATCH)

    return _examples.tf_loader(root, batches)


@workload.peer("dali")
def dali(root):
    from nvidia.dali import tfrecord

    wanted = {
        name: tfrecord.FixedLenFeature(shape, getattr(tfrecord, dtype), np.dtype(dtype).type(0).item())
        for name, (dtype, shape) in COLUMNS.items()
    }
    return _loaders.dali_loader(lambda: _examples.dali_reader(root, wanted), BATCH)
