"""Small Examples, where the work is framing, checksums and protobuf."""

from functools import partial

import numpy as np
from harness import Workload, cores

from workloads import _fashion, _wire

FILES = 4
BATCH = 256
PIXELS = _fashion.SIDE**2


def example(image, label):
    return _wire.example({"image": image, "label": np.array(label)})


def write(folder, scale):
    from headrace.formats import TFRecordWriter

    examples = [example(image.tobytes(), label) for image, label in zip(*_fashion.records(), strict=True)]
    for number in range(FILES):
        with TFRecordWriter(folder / f"train-{number}.tfrecord") as writer:
            for record in examples[number::FILES] * scale:
                writer.write(record)


def check(_, output):
    assert len(output["label"]) == 2 * BATCH, f"{len(output['label'])} rows in two batches"
    _fashion.check_rows(output["image"], output["label"], _fashion.records()[0].reshape(-1, PIXELS))


workload = Workload(
    "Examples of 784 bytes and a label, in 4 files: checksums, parse, decode_raw, batch 256.",
    check,
    data=partial(_fashion.build, "tfrecord", write),
    scalable=True,
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats

    features = {"image": formats.Raw("uint8", (PIXELS,)), "label": formats.Fixed("int64")}
    return hr.Pipeline(formats.TFRecord(root, features)).batch(BATCH).repeat()


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def parse(records):
        parsed = tf.io.parse_example(records, features)
        return {"image": tf.io.decode_raw(parsed["image"], tf.uint8), "label": parsed["label"]}

    def batches(file):
        # A thread takes a file from end to end, and parses several batches in a call.
        return tf.data.TFRecordDataset(file).batch(8 * BATCH).map(parse).rebatch(BATCH)

    files = tf.data.Dataset.from_tensor_slices(sorted(map(str, root.iterdir()))).repeat()
    return files.interleave(batches, cores(), num_parallel_calls=cores(), deterministic=False)


@workload.limit
def limit(root):
    from workloads import _tfrecord_limit

    return _tfrecord_limit.batches(root)
