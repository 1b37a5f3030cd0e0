"""JPEGs inside TFRecord files, shuffled, from the disk."""

import numpy as np

from workloads import _augment, _examples, _shards, _wire, jpeg
from workloads._shards import FILES, SHUFFLE_BUFFER


def write(path, photos):
    records = [_wire.example({"image": data, "label": np.array(label)}) for data, label in photos]
    places = zip(_examples.write(path, records), records, photos, strict=True)
    return [start + record.index(data) for start, record, (data, _) in places]


workload = _shards.workload(".tfrecord", write)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats

    features = {"image": formats.Fixed("bytes"), "label": formats.Fixed("int64")}
    return _augment.augmented(hr.Pipeline(formats.TFRecord(root / "*.tfrecord", features)).shuffle())


@workload.peer("dali")
def dali(root):
    from nvidia.dali import tfrecord

    def read():
        image, label = (
            tfrecord.FixedLenFeature((), *kind) for kind in ((tfrecord.string, ""), (tfrecord.int64, 0))
        )
        fields = _examples.dali_reader(root, {"image": image, "label": label}, **_shards.DALI_OPTIONS)
        return fields["image"], fields["label"]

    return jpeg.dali_recipe(read)


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}

    def read(record):
        fields = tf.io.parse_single_example(record, features)
        return fields["image"], fields["label"]

    files = tf.data.Dataset.from_tensor_slices(_examples.files(root)).shuffle(FILES).repeat()
    records = files.interleave(
        tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
    )
    return jpeg.tf_recipe(records.shuffle(SHUFFLE_BUFFER), read)
