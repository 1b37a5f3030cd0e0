"""The small records of `cifar`, `tfrecord` and `hdf5`: Fashion-MNIST's training set, or a look-alike."""

import gzip
import os
from functools import cache
from pathlib import Path

import numpy as np
from harness import CACHE, Data, published, warm

COUNT = 60_000
SIDE = 28
DEBIAN = Path("/usr/share/datasets/fashion-mnist")
IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def _folder():
    if given := os.environ.get("HEADRACE_FASHION_MNIST"):
        folder = Path(given).expanduser()
        if not ((folder / IMAGES).exists() and (folder / LABELS).exists()):
            raise SystemExit(f"HEADRACE_FASHION_MNIST must name a folder with {IMAGES} and {LABELS}: {given}")
        return folder
    return DEBIAN if (DEBIAN / IMAGES).exists() else None


@cache
def records():
    """The uint8 images and their labels."""
    if (folder := _folder()) is None:
        return _synthetic()
    images = np.frombuffer(gzip.decompress((folder / IMAGES).read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((folder / LABELS).read_bytes()), np.uint8, offset=8)
    return images.reshape(COUNT, SIDE, SIDE), labels


def _synthetic():
    """Grain on a black ground, which takes about half of each picture, as in the real ones."""
    rng = np.random.default_rng(0)
    inside = np.abs(np.arange(SIDE) - SIDE / 2) < rng.integers(7, 14, (2, COUNT, 1))
    grain = rng.integers(96, 256, (COUNT, SIDE, SIDE), np.uint8)
    return grain * inside[0, :, :, None] * inside[1, :, None, :], rng.integers(0, 10, COUNT, np.uint8)


def build(name, write, scale):
    """The folder that `write(folder, scale)` fills with `scale` copies of every record."""
    real = _folder() is not None
    root = CACHE / "data" / f"{name}-{'fashion' if real else 'synthetic'}-x{scale}"
    if not root.exists():
        with published(root) as folder:
            write(folder, scale)
    kind = (
        "Fashion-MNIST records"
        if real
        else "**synthetic** records (set HEADRACE_FASHION_MNIST for real ones)"
    )
    return Data(root, f"Data: {COUNT * scale:,} {kind}, {warm(root) / 1e6:,.0f} MB.")


def check_rows(images, labels, expected):
    """Every row is one of the `expected` images, with its label, and few come twice."""
    known = set(zip(map(np.ndarray.tobytes, expected), records()[1].tolist(), strict=True))
    assert images.dtype == expected.dtype, f"images are {images.dtype}"
    assert images.shape == (len(labels), *expected.shape[1:]), f"images have the shape {images.shape}"
    rows = list(zip(map(np.ndarray.tobytes, images), labels.ravel().tolist(), strict=True))
    assert known.issuperset(rows), "a row is not a record with its label"
    assert len(set(rows)) > 0.9 * len(rows), f"only {len(set(rows))} of {len(rows)} rows are distinct"
