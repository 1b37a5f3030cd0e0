"""TensorFlow's classic CIFAR-10 input: many cheap steps on small images, where any cost per sample shows."""

import random
from functools import partial

import numpy as np
from harness import Workload

from workloads import _cifar, _fashion, _loaders
from workloads._cifar import BATCH, BRIGHTNESS, CONTRAST, CROP, LEAST_DEVIATION, OFFSETS, RECORD, SIDE

SHUFFLE_BUFFER = 10_000  # tf.data cannot shuffle all of a file that it does not hold in memory.

workload = Workload(
    "CIFAR-layout records in 6 files: shuffle, crop 24, flip, brightness, contrast, standardise, batch 128.",
    _cifar.check,
    data=partial(_fashion.build, "cifar", _cifar.write),
    scalable=True,
)


@workload.headrace
def headrace(root, batch=BATCH):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    colour = T.RandomBrightness(BRIGHTNESS), T.RandomContrast(*CONTRAST), T.Standardize()
    return (
        hr.Pipeline(formats.Cifar10(root))
        .shuffle()
        .map(T.RandomCrop(CROP), T.RandomFlip(), *colour)
        .batch(batch)
        .repeat()
    )


def tf_records(root):
    import tensorflow as tf

    return tf.data.FixedLengthRecordDataset(_cifar.files(root), RECORD).repeat().shuffle(SHUFFLE_BUFFER)


@workload.peer("tf.data-vectorised", environment="tf.data")
def tf_data_vectorised(root, batch=BATCH):
    import tensorflow as tf

    def lines(planes, numbers):
        # Twice, this crops both axes by whole lines, which is twice as fast as a gather of pixels.
        return tf.transpose(tf.gather(planes, numbers, axis=2, batch_dims=1), (0, 1, 3, 2))

    def distort(records):
        rows, steps = tf.io.decode_raw(records, tf.uint8), tf.range(CROP)
        top, left = tf.unstack(tf.random.uniform((2, batch, 1), 0, OFFSETS, tf.int32))
        across = tf.where(tf.random.uniform((batch, 1)) < 0.5, steps, steps[::-1])
        crops = lines(lines(tf.reshape(rows[:, 1:], (batch, 3, SIDE, SIDE)), top + steps), left + across)
        image = tf.reshape(tf.cast(crops, tf.float32), (batch, 3, -1))
        # Brightness, contrast and standardising fold into one gain and bias for each plane.
        means = tf.reduce_mean(image, 2, keepdims=True)
        variances = tf.reduce_mean(tf.square(image), 2, keepdims=True) - means**2
        factor = tf.random.uniform((batch, 1, 1), *CONTRAST)
        levels = means + tf.random.uniform((batch, 1, 1), -BRIGHTNESS, BRIGHTNESS)
        levels -= tf.reduce_mean(levels, 1, keepdims=True)
        variance = tf.reduce_mean(variances * factor**2 + levels**2, 1, keepdims=True)
        gain = tf.math.rsqrt(tf.maximum(variance, LEAST_DEVIATION**2))
        image = image * (factor * gain) + (levels - means * factor) * gain
        return {"image": tf.reshape(image, (batch, 3, CROP, CROP)), "label": rows[:, 0]}

    dataset = tf_records(root).batch(batch, drop_remainder=True)
    return dataset.map(distort, tf.data.AUTOTUNE, deterministic=False).prefetch(tf.data.AUTOTUNE)


@workload.peer("tf.data")
def tf_data(root):
    import tensorflow as tf

    def distort(record):
        row = tf.io.decode_raw(record, tf.uint8)
        image = tf.image.random_crop(tf.reshape(row[1:], (3, SIDE, SIDE)), (3, CROP, CROP))
        image = tf.cast(tf.image.random_flip_left_right(tf.transpose(image, (1, 2, 0))), tf.float32)
        image = tf.image.random_contrast(tf.image.random_brightness(image, BRIGHTNESS), *CONTRAST)
        return {"image": tf.image.per_image_standardization(image), "label": row[0]}

    dataset = tf_records(root).map(distort, tf.data.AUTOTUNE, deterministic=False)
    return dataset.batch(BATCH).prefetch(tf.data.AUTOTUNE)


def mapped(root):
    return [np.asarray(np.memmap(file, mode="r")).reshape(-1, RECORD) for file in _cifar.files(root)]


def distort_batch(parts, ids):
    rows = np.stack([parts[index % len(parts)][index // len(parts)] for index in ids.tolist()])
    planes = rows[:, 1:].reshape(-1, 3, SIDE, SIDE)
    windows = np.lib.stride_tricks.sliding_window_view(planes, (CROP, CROP), (2, 3))
    top, left = np.random.randint(OFFSETS, size=(2, len(ids)))
    crops, flip = windows[np.arange(len(ids)), :, top, left], np.random.random(len(ids)) < 0.5
    crops[flip] = crops[flip][..., ::-1]
    image = crops.astype(np.float32).reshape(len(ids), 3, -1)
    # Folded as for tf.data. `einsum` is NumPy's fastest sum.
    means = np.einsum("npx->np", image) / CROP**2
    variances = np.einsum("npx,npx->np", image, image) / CROP**2 - means**2
    factor = np.random.uniform(*CONTRAST, (len(ids), 1))
    levels = means + np.random.uniform(-BRIGHTNESS, BRIGHTNESS, (len(ids), 1))
    levels -= levels.mean(1, keepdims=True)
    gain = np.maximum((variances * factor**2 + levels**2).mean(1, keepdims=True), LEAST_DEVIATION**2) ** -0.5
    image *= np.float32(factor * gain)[..., None]
    image += np.float32((levels - means * factor) * gain)[..., None]
    return {"image": image.reshape(crops.shape), "label": rows[:, 0].astype(np.int64)}


def distort_sample(parts, index):
    row = parts[index % len(parts)][index // len(parts)]
    top, left = random.randrange(OFFSETS), random.randrange(OFFSETS)
    crop = row[1:].reshape(3, SIDE, SIDE)[:, top : top + CROP, left : left + CROP]
    image = crop[..., :: random.choice((1, -1))].astype(np.float32).reshape(3, -1)
    image += random.uniform(-BRIGHTNESS, BRIGHTNESS)
    means = image.sum(1, keepdims=True) / CROP**2
    image -= means
    image *= random.uniform(*CONTRAST)
    image += means - means.sum() / 3
    image *= 1 / max((np.vdot(image, image) / image.size) ** 0.5, LEAST_DEVIATION)
    return {"image": image.reshape(crop.shape), "label": int(row[0])}


@workload.peer("torch-vectorised", environment="torch")
def torch_vectorised(root, batch=BATCH):
    parts = mapped(root)
    return _loaders.torch_batch_loader(partial(distort_batch, parts), sum(map(len, parts)), batch)


@workload.peer("torch")
def torch(root, batch=BATCH, processes=True):
    parts = mapped(root)
    ids = range(sum(map(len, parts)))
    return _loaders.torch_loader(
        partial(distort_sample, parts), ids, batch, shuffle=True, processes=processes
    )


@workload.limit
def limit(root):
    from workloads import _cifar_limit

    return _cifar_limit.batches(root)
