"""Small nets and their data, made in the working directory."""

from pathlib import Path

import cv2
import h5py
import lmdb
import numpy as np
import pytest

from headrace.caffe import Blob, Net

COUNT = 7
PLANES = np.random.default_rng(0).integers(0, 256, (COUNT, 3, 6, 7), np.uint8)
"""The pictures of every source that `folder` makes, in BGR. Picture n has the label n."""

WINDOWS = "# 0\n0.png\n3\n6\n7\n3\n5 0.9 0 0 3 3\n6 0.4 1 1 2 2\n7 0.1 3 2 6 5\n"
WINDOWS += "# 1\n1.png\n3\n6\n7\n1\n8 0.5 2 1 5 4\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_db("db", [datum(planes, label) for label, planes in enumerate(PLANES)])
    for label, planes in enumerate(PLANES):
        cv2.imwrite(f"{label}.png", planes.transpose(1, 2, 0))
    Path("list.txt").write_text("".join(f"{n}.png {n}\n" for n in range(COUNT)))
    Path("windows.txt").write_text(WINDOWS)
    for name, rows in (("a.h5", slice(3)), ("b.h5", slice(3, None))):
        with h5py.File(name, "w") as file:
            file["data"], file["label"] = PLANES[rows], np.arange(COUNT)[rows]
    Path("h5.txt").write_text("a.h5\nb.h5\n")
    return tmp_path


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def datum(image, label=0):
    """From planes, or from a file's bytes."""
    if isinstance(image, bytes):
        return b"\x22" + varint(len(image)) + image + b"\x28" + varint(label) + b"\x38\x01"
    shape = b"".join(bytes([tag]) + varint(size) for tag, size in zip((8, 16, 24), image.shape, strict=True))
    return shape + b"\x22" + varint(image.size) + image.tobytes() + b"\x28" + varint(label)


def write_db(path, datums):
    with lmdb.open(str(path), sync=False) as database, database.begin(write=True) as transaction:
        for key, value in enumerate(datums):
            transaction.put(b"%08d" % key, value)


def write_mean(path, planes):
    mean = Blob(1, *planes.shape)
    mean.data = planes
    Path(path).write_bytes(mean.to_proto())


def layer(kind, body="", tops="data label", name=None):
    tops = " ".join(f'top: "{top}"' for top in tops.split())
    return f'layer {{\n name: "{name or kind}" type: "{kind}" {tops}\n {body}\n}}\n'


def source_layer(kind, fields="", transform="", batch=3, source=None, **names):
    """A layer of this type on the data of `folder`."""
    message, default = {
        "Data": ("data_param { backend: LMDB", "db"),
        "ImageData": ("image_data_param {", "list.txt"),
        "WindowData": ("window_data_param {", "windows.txt"),
        "HDF5Data": ("hdf5_data_param {", "h5.txt"),
    }[kind]
    transform = transform and f"transform_param {{ {transform} }}"
    body = f'{transform} {message} source: "{source or default}" batch_size: {batch} {fields} }}'
    return layer(kind, body, **names)


def net_of(text, *arguments, **options):
    Path("net.prototxt").write_text(text)
    return Net("net.prototxt", *arguments, **options)


def forwards(text, count, *arguments, **options):
    """Each top's rows, over so many forwards."""
    with net_of(text, *arguments, **options) as net:
        outputs = [net.forward() for _ in range(count)]
    return {top: np.concatenate([output[top] for output in outputs]) for top in outputs[0]}


def crops_of(planes, size):
    """The top, left and mirror of each crop, by its bytes."""
    return {
        planes[:, top : top + size, left : left + size][..., ::step].astype(np.float32).tobytes(): (
            top,
            left,
            step,
        )
        for top in range(planes.shape[1] - size + 1)
        for left in range(planes.shape[2] - size + 1)
        for step in (1, -1)
    }
