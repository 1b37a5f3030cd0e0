"""TFRecord files of made-up Examples, and how the peers read such files."""

from itertools import accumulate
from pathlib import Path

from harness import CACHE, Data, cores, published, warm

from workloads import _wire

FILES = 4
DISTINCT = 4096
COPIES = 16
BATCH = 256
FRAME_HEAD, FRAME_TAIL = 12, 4


def write(path, records):
    """Write a TFRecord file, and beside it the index that DALI needs. Return each record's offset."""
    from headrace.formats import TFRecordWriter

    with TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)
    sizes = [FRAME_HEAD + len(record) + FRAME_TAIL for record in records]
    starts = list(accumulate(sizes[:-1], initial=0))
    lines = (f"{start} {size}\n" for start, size in zip(starts, sizes, strict=True))
    path.with_suffix(".idx").write_text("".join(lines))
    return [start + FRAME_HEAD for start in starts]


def build(name, features):
    """`features(number)` is the content of an Example."""
    root = CACHE / "data" / name
    if not root.exists():
        records = [_wire.example(features(number)) for number in range(DISTINCT)]
        with published(root) as folder:
            for number in range(FILES):
                write(folder / f"train-{number}.tfrecord", records[number::FILES] * COPIES)
    return Data(root, f"Data: {DISTINCT * COPIES:,} generated Examples, {warm(root) / 1e6:,.0f} MB.")


def files(root):
    return sorted(map(str, root.glob("*.tfrecord")))


def dali_reader(root, features, **options):
    from nvidia.dali import fn

    indexes = [str(Path(file).with_suffix(".idx")) for file in files(root)]
    return fn.readers.tfrecord(path=files(root), index_path=indexes, features=features, **options)


def tf_loader(root, batches):
    """`batches(records)` parses the data set of one file, which a thread takes from end to end."""
    import tensorflow as tf

    names = tf.data.Dataset.from_tensor_slices(files(root)).repeat()
    return names.interleave(
        lambda file: batches(tf.data.TFRecordDataset(file)),
        cores(),
        num_parallel_calls=cores(),
        deterministic=False,
    )
