"""TensorFlow's classic CIFAR-10 input: a list of files, a shuffle, fixed-length records, distortion, batches.

Give it the folder of the binary version, `cifar-10-batches-bin`. With none, it makes up a small one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import headrace as hr
from headrace import formats
from headrace import transforms as T


def distorted_inputs(folder, batch_size):
    files = [folder / f"data_batch_{number}.bin" for number in range(1, 6)]
    return (
        hr.Pipeline(formats.Cifar10(files), seed=0)  # FixedLength(files, 3073), with each record parsed.
        .shuffle()  # All the records of all the files, so no shuffling queue is needed.
        .map(T.RandomCrop(24), T.RandomFlip(), T.RandomBrightness(63), T.RandomContrast(0.2, 1.8))
        .map(T.Standardize())
        .repeat()
        .batch(batch_size)
    )


def inputs(folder, batch_size):
    source = formats.Cifar10(folder / "test_batch.bin")
    return hr.Pipeline(source).map(T.CenterCrop(24), T.Standardize()).batch(batch_size)


def make_up(folder):
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = rng.integers(0, 256, (200, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")
    return folder


def main(folder):
    for batch in distorted_inputs(folder, 128).take(3):
        images = batch["image"]
        print(f"train: {images.dtype} {images.shape}, deviation {images.std():.2f}")
    print(f"test: {sum(len(batch['label']) for batch in inputs(folder, 128))} images")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else make_up(Path(scratch)))
