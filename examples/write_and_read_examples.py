"""Write pictures to a TFRecord file as Examples, and read them back with repeat, map, shuffle and batch."""

import tempfile
from pathlib import Path

import numpy as np

import headrace as hr
from headrace import formats

FEATURES = {
    "image_raw": formats.Raw("uint8", ("height", "width")),  # Each record gives its own sizes.
    "label": formats.Fixed("int64"),
}


def write(path, images, labels):
    with formats.TFRecordWriter(path, compression="gzip") as writer:
        for image, label in zip(images, labels, strict=True):
            height, width = image.shape
            example = {"height": height, "width": width, "label": label, "image_raw": image.tobytes()}
            writer.write(formats.encode_example(example))


def normalize(sample):
    return sample["image_raw"].astype(np.float32).ravel() / 255 - 0.5, sample["label"]


def main(path):
    labels = np.arange(100) % 10
    write(path, [np.full((28, 28), 25 * label, np.uint8) for label in labels], labels)

    pipe = hr.Pipeline(formats.TFRecord(path, FEATURES)).repeat(2).map(normalize).shuffle(buffer=50).batch(80)
    for images, labels in pipe:
        matches = np.allclose(images[:, 0], 25 * labels / 255 - 0.5, atol=1e-6)
        print(images.shape, labels.shape, "labels match" if matches else "labels differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "train.tfrecord")
