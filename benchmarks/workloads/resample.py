"""The resampler alone, against `cv2.resize`, on pixels that need no decoding."""

import numpy as np
from harness import Workload

from workloads import _augment, _datums, _photos
from workloads._augment import BATCH, SIZE
from workloads._datums import COUNT, HEADER, SIDE


def check(root, output):
    listing = _photos.listing(root / "photos")
    photos = [(listing[label % len(listing)][0], label) for label in range(COUNT)]
    _augment.check_crops(photos, {**output, "image": output["image"][..., ::-1]})  # Datums are BGR.


workload = Workload(
    "Pictures of 256x256, interleaved in an array or planar in raw Datums: shuffle, random resized crop 224 "
    "(bilinear, no antialias), flip, uint8, batch 64. The limit is `cv2.resize` on the interleaved ones.",
    check,
    data=_datums.build,
)


def interleaved(root):
    import lmdb

    images = np.empty((COUNT, SIDE, SIDE, 3), np.uint8)
    with lmdb.open(str(root / "db"), readonly=True, lock=False) as database, database.begin() as read:
        for image, (_, datum) in zip(images, read.cursor(), strict=True):
            planes = np.frombuffer(datum, np.uint8, image.size, len(HEADER) + 4).reshape(3, SIDE, SIDE)
            image[:] = planes.transpose(1, 2, 0)
    return images


def crops(source):
    import headrace as hr
    from headrace import transforms as T

    steps = T.RandomResizedCrop(SIZE, antialias=False), T.RandomFlip()
    return hr.Pipeline(source).shuffle().map(*steps).repeat().batch(BATCH)


@workload.headrace
def headrace(root):
    from headrace import formats

    return crops(formats.Arrays(image=interleaved(root), label=np.arange(COUNT)))


@workload.variant("planar")
def planar(root):
    from headrace import formats

    return crops(formats.Datums(root / "db"))


@workload.limit
def limit(root):
    return _augment.crops_with_opencv(list(zip(interleaved(root), range(COUNT), strict=True)))
