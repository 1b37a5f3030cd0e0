"""The bare computation of `lmdb` on one core: a kernel for each sample, from the map. No headrace code."""

import lmdb
import numba
import numpy as np

from workloads._datums import BATCH, COUNT, CROP, HEADER, MEAN, SIDE

PIXELS_AT = len(HEADER) + 4  # After the field's tag and length.


@numba.njit(cache=True)
def store(datum, out):
    planes = datum[PIXELS_AT : PIXELS_AT + 3 * SIDE * SIDE].reshape(3, SIDE, SIDE)
    top, left = np.random.randint(SIDE - CROP + 1), np.random.randint(SIDE - CROP + 1)
    mirror = np.random.random() < 0.5
    for channel in range(3):
        mean = np.float32(MEAN[channel])
        for y in range(CROP):
            source, target = planes[channel, top + y, left:], out[channel, y]
            if mirror:
                for x in range(CROP):
                    target[x] = np.float32(source[np.uint64(CROP - 1 - x)]) - mean
            else:
                for x in range(CROP):
                    target[x] = np.float32(source[x]) - mean


def batches(root):
    images, labels = np.empty((BATCH, 3, CROP, CROP), np.float32), np.empty(BATCH, np.int64)
    with (
        lmdb.open(str(root / "db"), readonly=True, lock=False) as database,
        database.begin(buffers=True) as read,
    ):
        cursor = read.cursor()
        while True:
            for row in range(BATCH):
                if not cursor.next():
                    cursor.first()
                labels[row] = int(cursor.key()) % COUNT
                store(np.frombuffer(cursor.value(), np.uint8), images[row])
            yield {"image": images, "label": labels}
