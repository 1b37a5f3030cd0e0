"""Compressed rows in random order, where the work is to inflate each chunk no more than once an epoch."""

import os
from functools import cache, partial

import numpy as np
from harness import Workload

from workloads import _fashion, _loaders

FILE = "train.h5"
FIELDS = ("image", "label")
CHUNK = BATCH = 256
WINDOW = 16  # The chunks whose rows the limit mixes.


def columns():
    images, labels = _fashion.records()
    return images[:, None] / np.float32(255), labels.astype(np.int64)


def write(folder, scale):
    import h5py

    with h5py.File(folder / FILE, "w") as file:
        for name, rows in zip(FIELDS, columns(), strict=True):
            shape, chunks = (len(rows) * scale, *rows.shape[1:]), (CHUNK, *rows.shape[1:])
            dataset = file.create_dataset(name, shape, rows.dtype, chunks=chunks, compression="gzip")
            for start in range(0, len(dataset), len(rows)):
                dataset[start : start + len(rows)] = rows


def build(scale=1):
    return _fashion.build("hdf5", write, scale)


def check(_, output):
    assert len(output["label"]) == 2 * BATCH, f"{len(output['label'])} rows in two batches"
    _fashion.check_rows(output["image"], output["label"], columns()[0])


def check_shuffled(pipeline, root):
    """Apart from `check`, because the fastest peer does not shuffle."""
    (batch,) = pipeline(root).take(1)
    chunks = len(set(batch.ids // CHUNK))
    assert chunks >= 8, f"the first batch has rows of only {chunks} chunks"


def pipeline(root):
    import headrace as hr
    from headrace import formats

    return hr.Pipeline(formats.HDF5(root / FILE, FIELDS)).shuffle().batch(BATCH).repeat()


workload = Workload(
    "float32 rows of 1x28x28 in gzip chunks of 256, shuffled, batch 256, not held in memory.",
    check,
    partial(check_shuffled, pipeline),
    build,
    scalable=True,
)

workload.headrace(pipeline)


@cache
def datasets(root):
    """Opened once in each process that reads."""
    import h5py

    file = h5py.File(root / FILE)
    return {name: file[name] for name in FIELDS}


def count(root):
    import h5py

    with h5py.File(root / FILE) as file:
        return len(file["label"])


@workload.peer("h5py-unshuffled", environment="h5py")
def h5py_loop(root):
    for start in _loaders.endless(range(0, count(root), BATCH)):
        yield {name: dataset[start : start + BATCH] for name, dataset in datasets(root).items()}


def read_rows(root, indices):
    # In order, so that rows of one chunk share its inflation.
    return {name: dataset[np.sort(indices)] for name, dataset in datasets(root).items()}


@workload.peer("torch")
def torch(root):
    return _loaders.torch_batch_loader(partial(read_rows, root), count(root), BATCH)


@workload.limit
def limit(root):
    """ISA-L inflates chunks in random order, and one copy deals their rows over a window."""
    import h5py
    from isal import isal_zlib

    with h5py.File(root / FILE) as file:
        whole = len(file["label"]) // CHUNK
        chunks = [{name: file[name].id.get_chunk_info(index) for name in FIELDS} for index in range(whole)]
        window = {
            name: np.empty((WINDOW * CHUNK, *file[name].shape[1:]), file[name].dtype) for name in FIELDS
        }
    order, rng = _loaders.endless(chunks, shuffle=True), np.random.default_rng()
    with open(root / FILE, "rb", buffering=0) as file:
        while True:
            for places in rng.permutation(WINDOW * CHUNK).reshape(WINDOW, CHUNK):
                for name, chunk in next(order).items():
                    rows = window[name]
                    stored = os.pread(file.fileno(), chunk.size, chunk.byte_offset)
                    data = isal_zlib.decompress(stored, bufsize=rows[:CHUNK].nbytes)
                    rows[places] = np.frombuffer(data, rows.dtype).reshape(CHUNK, *rows.shape[1:])
            for start in range(0, WINDOW * CHUNK, BATCH):
                yield {name: rows[start : start + BATCH] for name, rows in window.items()}
