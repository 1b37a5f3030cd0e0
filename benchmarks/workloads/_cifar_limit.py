"""The bare computation of `cifar` on one core: one kernel a batch, from mapped files. No headrace code."""

import numba
import numpy as np

from workloads._cifar import BATCH, BRIGHTNESS, CONTRAST, CROP, LEAST_DEVIATION, OFFSETS, RECORD, SIDE, files

AREA = CROP * CROP


@numba.njit(cache=True, fastmath=True)
def distort(parts, ids, images, labels):
    crop, means = np.empty((3, AREA), np.uint8), np.empty(3)
    for row, index in enumerate(ids):
        record = parts[index % len(parts)][index // len(parts)]
        labels[row] = record[0]
        corner = 1 + np.random.randint(OFFSETS) * SIDE + np.random.randint(OFFSETS)
        flip = np.random.random() < 0.5
        delta, factor = np.random.uniform(-BRIGHTNESS, BRIGHTNESS), np.random.uniform(*CONTRAST)
        variance = 0.0
        for channel in range(3):
            plane, pixels = record[corner + channel * SIDE * SIDE :], crop[channel]
            for y in range(CROP):
                if flip:
                    for x in range(CROP):
                        pixels[y * CROP + x] = plane[y * SIDE + CROP - 1 - x]
                else:
                    for x in range(CROP):
                        pixels[y * CROP + x] = plane[y * SIDE + x]
            total = squares = np.float32(0)
            for at in range(AREA):
                value = np.float32(pixels[at])
                total += value
                squares += value * value
            means[channel] = total / AREA
            variance += factor**2 * (squares / AREA - means[channel] ** 2) / 3
        mean = means.mean() + delta
        gain = 1 / max(np.sqrt(variance + means.var()), LEAST_DEVIATION)
        for channel in range(3):
            pixels, out = crop[channel], images[row, channel]
            a = np.float32(factor * gain)
            b = np.float32((means[channel] * (1 - factor) + delta - mean) * gain)
            for at in range(AREA):
                out[at] = np.float32(pixels[at]) * a + b


def batches(root):
    parts = tuple(np.asarray(np.memmap(file, mode="r")).reshape(-1, RECORD) for file in files(root))
    images, labels = np.empty((BATCH, 3, CROP, CROP), np.float32), np.empty(BATCH, np.int64)
    count, flat = sum(map(len, parts)), images.reshape(BATCH, 3, AREA)
    while True:
        for ids in np.random.permutation(count)[: count // BATCH * BATCH].reshape(-1, BATCH):
            distort(parts, ids, flat, labels)
            yield {"image": images, "label": labels}
