"""The ImageNet training recipe, with the plain bilinear resize that every peer has."""

import random
from functools import partial

import numpy as np
from harness import Workload

from workloads import _augment, _loaders, _photos
from workloads._augment import BATCH, MEAN, RATIO, SCALE, SIZE, STD

workload = Workload(
    "Shuffle, decode, random resized crop 224 (bilinear, no antialias), flip, normalise, float32 NCHW, "
    "batch 64.",
    _augment.check,
    partial(_augment.check_resize, antialias=False),
    _photos.build,
)


@workload.headrace
def headrace(root):
    return _augment.pipeline(root, antialias=False)


@workload.peer("dali")
def dali(root, batch=BATCH):
    from nvidia.dali import fn

    paths, labels = map(list, zip(*_photos.listing(root), strict=True))
    return dali_recipe(lambda: fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True), batch)


def dali_recipe(read, batch=BATCH):
    from nvidia.dali import fn, types

    def graph():
        data, label = read()
        image = fn.decoders.image_random_crop(data, random_area=SCALE, random_aspect_ratio=RATIO)
        image = fn.resize(image, size=(SIZE, SIZE), interp_type=types.INTERP_LINEAR, antialias=False)
        image = fn.crop_mirror_normalize(image, mean=MEAN, std=STD, mirror=fn.random.coin_flip())
        return {"image": image, "label": label}

    return _loaders.dali_loader(graph, batch)


def tf_box(shape):
    """(top, left, height, width) of a random resized crop."""
    import tensorflow as tf

    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=RATIO,
        area_range=SCALE,
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.concat([corner[:2], extent[:2]], 0)


def tf_crop(data, box=tf_box):
    import tensorflow as tf

    image = tf.io.decode_and_crop_jpeg(data, box(tf.io.extract_jpeg_shape(data)), channels=3)
    return tf.image.resize(image, (SIZE, SIZE))


def tf_recipe(dataset, read, batch=BATCH, crop=tf_crop):
    """`read` turns an element of `dataset` into a file's bytes and a label."""
    import tensorflow as tf

    def load(*element):
        data, label = read(*element)
        image = tf.transpose(tf.image.random_flip_left_right(crop(data)), (2, 0, 1))
        # Planes first: broadcasting over a last axis of three is much slower.
        return {"image": (image - mean) * gain, "label": label}

    mean, gain = tf.reshape(MEAN, (3, 1, 1)), 1 / tf.reshape(STD, (3, 1, 1))
    dataset = dataset.map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
    return dataset.batch(batch).prefetch(tf.data.AUTOTUNE)


@workload.peer("tf.data")
def tf_data(root, batch=BATCH, crop=tf_crop):
    import tensorflow as tf

    paths, labels = map(list, zip(*_photos.listing(root), strict=True))
    dataset = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(len(paths)).repeat()
    return tf_recipe(dataset, lambda path, label: (tf.io.read_file(path), label), batch, crop)


def crop_with_opencv(photo, flags=0):
    """The sample, with its image as uint8 in OpenCV's channel order.

    `photo` is a path and a label, and then a length and an offset if the image is a part of that file.
    """
    return {"image": view_with_opencv(decode_with_opencv(photo, flags)), "label": photo[1]}


def decode_with_opencv(photo, flags=0):
    import cv2

    cv2.setNumThreads(1)  # Here, to reach every peer's workers however they are started.
    path, _, length, offset = (*photo, -1, 0)[:4]
    data = np.fromfile(path, np.uint8, length, offset=offset)
    return cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION | flags)


def view_with_opencv(image):
    import cv2

    left, top, width, height = _augment.random_box(image.shape[1], image.shape[0])
    image = cv2.resize(image[top : top + height, left : left + width], (SIZE, SIZE))
    return cv2.flip(image, 1) if random.random() < 0.5 else image


def load_with_opencv(photo, crop=crop_with_opencv):
    image, label = crop(photo).values()
    return {"image": normalise_with_opencv(image), "label": label}


def normalise_with_opencv(image):
    import cv2

    # One pass over each plane converts and normalises it.
    planes = np.empty((3, SIZE, SIZE), np.float32)
    for plane, out, mean, std in zip(cv2.split(image)[::-1], planes, MEAN, STD, strict=True):
        cv2.addWeighted(plane, 1 / std, plane, 0, -mean / std, dst=out, dtype=cv2.CV_32F)
    return planes


@workload.peer("torch")
def torch(root):
    return _loaders.torch_loader(load_with_opencv, _photos.listing(root), BATCH, shuffle=True)


@workload.peer("grain")
def grain(root):
    return _loaders.grain_loader(load_with_opencv, _photos.listing(root), BATCH, shuffle=True)


@workload.peer("spdl")
def spdl(root, batch=BATCH, crop=crop_with_opencv):
    load = partial(load_with_opencv, crop=crop)
    return _loaders.spdl_loader(load, _photos.listing(root), batch, shuffle=True, processes=False)


@workload.limit
def limit(root):
    from workloads import _jpeg_limit

    return _jpeg_limit.batches(root)
