"""`jpeg` with a user's function in the middle, which parts the built-in steps."""

import numpy as np
from harness import Workload

from workloads import _augment, _photos, jpeg
from workloads._augment import BATCH, MEAN, SIZE, STD


def posterise(image):
    return image & 0xF0 | 8


def posterise_sample(sample):
    return {**sample, "image": posterise(sample["image"])}


def check(root, output):
    _augment.check(root, output)
    assert (np.rint(_augment.levels_of(output["image"])) % 16 == 8).all(), "the function was not applied"


workload = Workload(
    "`jpeg`, with a NumPy function that posterises each crop before it is normalised.",
    check,
    data=_photos.build,
    group="varied",
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    return (
        hr.Pipeline(formats.ImageFolder(root))
        .shuffle()
        .map(T.DecodeImage(), T.RandomResizedCrop(SIZE, antialias=False), T.RandomFlip())
        .map(posterise_sample)
        .map(T.Normalize(MEAN, STD), T.ChannelsFirst())
        .batch(BATCH)
        .repeat()
    )


@workload.peer("spdl")
def spdl(root):
    return jpeg.spdl(root, crop=lambda photo: posterise_sample(jpeg.crop_with_opencv(photo)))


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    def crop(data):
        # Traced, the function's two operators become TensorFlow's own, and need no GIL.
        return tf.cast(posterise(tf.cast(jpeg.tf_crop(data), tf.uint8)), tf.float32)

    return jpeg.tf_data(root, crop=crop)
