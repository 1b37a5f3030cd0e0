"""`jpeg` on files as a phone's camera saves them, where decoding is nearly all the work."""

import math
from functools import partial

import numpy as np
from harness import Workload

from workloads import _augment, _photos, jpeg
from workloads._augment import RATIO, SCALE

WIDTH, HEIGHT = 4000, 3000
BATCH = 8


def enlarge(picture, path):
    """With grain, without which the file would be a fraction of a real one's size."""
    from PIL import Image

    grain = np.random.default_rng(0).integers(-6, 7, (HEIGHT, WIDTH, 1), np.int16)
    pixels = np.asarray(picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)) + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)


def tf_box(shape):
    """(top, left, height, width) by torchvision's rule. TensorFlow's own rule gives smaller crops."""
    import tensorflow as tf

    whole = tf.cast(shape[:2], tf.float32)
    areas = tf.reduce_prod(whole) * tf.random.uniform([10], *SCALE)
    ratios = tf.exp(tf.random.uniform([10], *map(math.log, RATIO)))
    attempts = tf.round(tf.sqrt(tf.stack([areas / ratios, areas * ratios], 1)))
    fits = tf.reduce_all(attempts <= whole, 1)
    central = tf.minimum(tf.round(whole[::-1] * (1 / RATIO[0], RATIO[1])), whole)
    size = attempts[tf.argmax(fits)]
    box = tf.concat([tf.random.uniform([2]) * (whole - size + 1), size], 0)
    return tf.cast(
        tf.where(tf.reduce_any(fits), box, tf.concat([(whole - central) / 2, central], 0)), tf.int32
    )


workload = Workload(
    "`jpeg` on 12-megapixel files, batch 8, with every crop drawn by torchvision's rule. `spdl-reduced` has "
    "OpenCV decode at a quarter of the width and height, which is less work and gives other pixels.",
    _augment.check,
    data=partial(_photos.converted, "12mp", 16, ".jpg", enlarge),
    group="varied",
    stretch=2,
)
workload.headrace(partial(_augment.pipeline, antialias=False, batch=BATCH))
workload.peer("dali")(partial(jpeg.dali, batch=BATCH))
workload.peer("tf.data")(partial(jpeg.tf_data, batch=BATCH, crop=partial(jpeg.tf_crop, box=tf_box)))


@workload.peer("spdl-reduced", environment="spdl")
def spdl_reduced(root):
    import cv2

    return jpeg.spdl(root, BATCH, partial(jpeg.crop_with_opencv, flags=cv2.IMREAD_REDUCED_COLOR_4))
