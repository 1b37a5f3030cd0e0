"""Examples of unequal length, as in text, which are padded to the longest in their batch."""

from functools import partial

import numpy as np
from harness import Workload

from workloads import _examples, _loaders
from workloads._examples import BATCH


def features(number):
    rng = np.random.default_rng(number)
    return {"id": np.array(number), "tokens": rng.integers(1, 50_000, rng.integers(16, 513))}


def check(_, output):
    rows = [features(number)["tokens"] for number in output["id"].tolist()]
    assert len(set(output["id"].tolist())) == BATCH, "a batch is not 256 distinct rows"
    longest = max(map(len, rows))
    expected = np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
    np.testing.assert_array_equal(output["tokens"], expected, strict=True)


workload = Workload(
    "Examples of 16 to 512 tokens and an id, in 4 files: parse, pad to the batch's longest, batch 256.",
    check,
    data=partial(_examples.build, "examples-ragged", features),
    group="varied",
    checked_batches=1,  # Batches differ in width, so they cannot be joined.
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats

    wanted = {"id": formats.Fixed("int64"), "tokens": formats.VarLen("int64")}
    return hr.Pipeline(formats.TFRecord(root / "*.tfrecord", wanted)).batch(BATCH, pad_value=0).repeat()


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    # This kind of feature pads as it parses, with no sparse tensor between.
    tokens = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    wanted = {"id": tf.io.FixedLenFeature([], tf.int64), "tokens": tokens}
    return _examples.tf_loader(
        root, lambda records: records.batch(BATCH).map(lambda some: tf.io.parse_example(some, wanted))
    )


@workload.peer("dali")
def dali(root):
    from nvidia.dali import fn, tfrecord

    def graph():
        number, tokens = (
            tfrecord.FixedLenFeature((), tfrecord.int64, 0),
            tfrecord.VarLenFeature(tfrecord.int64, 0),
        )
        fields = _examples.dali_reader(root, {"id": number, "tokens": tokens})
        return {"id": fields["id"], "tokens": fn.pad(fields["tokens"])}

    return _loaders.dali_loader(graph, BATCH)
