"""The photographs decoded once at a shorter side of 256, and the contenders of the `cached` workloads."""

import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import dropwhile
from pathlib import Path

import numpy as np
from harness import CACHE, Data, cores, published, warm

from workloads import _augment, _loaders, _photos
from workloads._augment import BATCH, RATIO, SCALE, SIZE

SIDE = 256
WORK = "shuffle, random resized crop 224 (bilinear, no antialias), flip, uint8, batch 64."


def build(scale=1):
    """A folder with `pixels.raw` and its `index.npy`, which hold each photograph `scale` times.

    The link `photos` leads to as many JPEG files. headrace and FFCV add their own files on their first run.
    """
    photos = _photos.build()
    root = CACHE / "data" / f"decoded-{photos.path.name}-x{scale}"
    listing = _photos.listing(photos.path)
    jpegs = photos.path.with_name(f"{photos.path.name}-x{scale}")
    if not jpegs.exists():
        with published(jpegs) as folder:
            for number, (path, label) in enumerate(listing * scale):
                (folder / f"{label:04}").mkdir(exist_ok=True)
                (folder / f"{label:04}" / f"{number:08}.jpg").symlink_to(path)
    if not root.exists():
        with published(root) as folder, ThreadPoolExecutor(cores()) as pool:
            (folder / "photos").symlink_to(jpegs)
            index = []
            with open(folder / "pixels.raw", "wb") as file:
                images = pool.map(_decode, [path for path, _ in listing])
                for image, (_, label) in zip(images, listing, strict=True):
                    for _ in range(scale):
                        index.append((file.tell(), *image.shape[:2], label))
                        file.write(image.tobytes())
            np.save(folder / "index.npy", index)
    size = (root / "pixels.raw").stat().st_size
    return Data(root, f"{photos.note} Decoded: {len(listing) * scale:,} images, {size / 1e6:,.0f} MB.")


def _decode(path):
    from PIL import Image

    photo = Image.open(path).convert("RGB")
    size = [side * SIDE // min(photo.size) for side in photo.size]
    return np.asarray(photo.resize(size, Image.Resampling.BILINEAR))


def check(root, output):
    _augment.check_crops(_photos.listing(root / "photos"), output)


def _records(root):
    """The offset, height, width and label of each image."""
    return np.load(root / "index.npy").tolist()


def _images(root):
    pixels = np.memmap(root / "pixels.raw", mode="r").view(np.ndarray)
    return [(pixels[at : at + h * w * 3].reshape(h, w, 3), label) for at, h, w, label in _records(root)]


def _pipeline(root, cache, antialias):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    return (
        hr.Pipeline(formats.ImageFolder(root / "photos"))
        .shuffle()
        .map(T.DecodeImage(), T.Resize(SIDE))
        .cache(cache)
        .map(T.RandomResizedCrop(SIZE, antialias=antialias), T.RandomFlip())
        .batch(BATCH)
    )


def from_disk(root, antialias=False, cold=False):
    # A folder for each environment, so that of two versions of headrace neither reads the other's files.
    cache = root / f"headrace-{Path(sys.prefix).name}"
    pipeline = _pipeline(root, cache, antialias)
    if not (cache / "filled").exists():
        for _ in pipeline:
            pass
        (cache / "filled").touch()
    if not cold:
        warm(cache)
    return pipeline.repeat()


def from_memory(root):
    # The first epoch fills the cache. It counts towards the first batch, not the rate.
    with _pipeline(root, None, antialias=False).repeat().open() as run:
        yield from dropwhile(lambda batch: batch.epoch == 0, run)


def ffcv(root, cold=False):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip
    from ffcv.writer import DatasetWriter

    file = root / "ffcv" / "train.beton"
    if not file.exists():
        with published(file.parent) as folder:
            fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
            DatasetWriter(str(folder / file.name), fields, num_workers=cores()).from_indexed_dataset(
                _images(root)
            )
    if cold:  # FFCV's form for data that memory cannot hold. Its other form maps the file and keeps it all.
        options = {"os_cache": False, "order": OrderOption.QUASI_RANDOM}
    else:  # FFCV starts a thread and allocates its batches for each epoch, so an epoch is made long.
        warm(file.parent)
        options = {"order": OrderOption.RANDOM, "indices": np.tile(np.arange(len(_records(root))), 100)}
    steps = [RandomResizedCropRGBImageDecoder((SIZE, SIZE), SCALE, RATIO), RandomHorizontalFlip()]
    pipelines = {"image": steps, "label": [IntDecoder()]}
    loader = Loader(str(file), BATCH, num_workers=cores(), pipelines=pipelines, seed=0, **options)
    while True:
        for image, label in loader:
            yield {"image": image, "label": label}


def _read_crop(descriptor, record):
    """Read only the lines that the crop needs."""
    import cv2

    at, height, width, label = record
    left, top, w, h = _augment.random_box(width, height)
    lines = np.frombuffer(os.pread(descriptor, h * width * 3, at + top * width * 3), np.uint8)
    image = cv2.resize(lines.reshape(h, width, 3)[:, left : left + w], (SIZE, SIZE))
    return {"image": cv2.flip(image, 1) if random.random() < 0.5 else image, "label": label}


def spdl(root, cold=False):
    import cv2

    cv2.setNumThreads(1)
    with open(root / "pixels.raw", "rb") as file:
        if not cold:
            warm(root / "pixels.raw")
        load = partial(_read_crop, file.fileno())
        threads = 4 * cores() if cold else cores()  # Spare threads resize while others wait for the disk.
        yield from _loaders.spdl_loader(
            load, _records(root), BATCH, shuffle=True, processes=False, threads=threads
        )


def limit(root):
    return _augment.crops_with_opencv(_images(root))
