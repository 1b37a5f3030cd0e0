"""The ImageNet recipe of the image workloads: its constants, its headrace pipeline and its checks."""

import math
import os
import random
from functools import cache

import numpy as np

from workloads import _loaders, _photos

SIZE = 224
BATCH = 64
SCALE = (0.08, 1.0)
RATIO = (3 / 4, 4 / 3)
MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)


def pipeline(root, antialias, batch=BATCH, on=None):
    import headrace as hr
    from headrace import formats

    return augmented(hr.Pipeline(formats.ImageFolder(root)).shuffle(), antialias, batch, on)


def augmented(photos, antialias=False, batch=BATCH, on=None):
    from headrace import transforms as T

    crop = T.RandomResizedCrop(SIZE, antialias=antialias)
    steps = T.DecodeImage(), crop, T.RandomFlip(), T.Normalize(MEAN, STD), T.ChannelsFirst()
    return photos.map(*steps, on=on).batch(batch).repeat()


def gpu_pipeline(root, batch=BATCH):
    """uint8 crosses the bus, and the GPU normalises it."""
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    return (
        hr.Pipeline(formats.ImageFolder(root))
        .shuffle()
        .map(T.DecodeImage(), T.RandomResizedCrop(SIZE, antialias=False), T.RandomFlip())
        .repeat()
        .batch(batch)
        .to_device("cuda")
        .map(T.Normalize(MEAN, STD), T.ChannelsFirst())
    )


def torchvision_loader(root, views, *changes, antialias=False):
    """For each name in `views`, a random resized crop that is flipped, changed and normalised."""
    import torch
    from torchvision import io
    from torchvision.transforms import v2

    # torchvision's advice for speed: v2, on tensors, resized while they are still uint8.
    view = v2.Compose([v2.RandomResizedCrop(SIZE, antialias=antialias), v2.RandomHorizontalFlip(), *changes])
    mean, gain = torch.tensor(MEAN).view(3, 1, 1), 1 / torch.tensor(STD).view(3, 1, 1)

    def load(photo):
        path, label = photo
        image = io.decode_image(path, io.ImageReadMode.RGB)
        images = {name: view(image).float().sub_(mean).mul_(gain).contiguous() for name in views}
        return {**images, "label": label}

    return _loaders.torch_loader(load, _photos.listing(root), BATCH, shuffle=True)


def random_box(width, height):
    """(left, top, width, height) of a random resized crop, drawn by torchvision's rule."""
    for _ in range(10):
        area = width * height * random.uniform(*SCALE)
        ratio = math.exp(random.uniform(math.log(RATIO[0]), math.log(RATIO[1])))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    w, h = min(width, round(height * RATIO[1])), min(height, round(width / RATIO[0]))
    return (width - w) // 2, (height - h) // 2, w, h


def crops_with_opencv(pictures):
    """The bare crop, resize and flip on one core, for ever, of (image, label) pairs in memory."""
    import cv2

    cv2.setNumThreads(1)
    shuffled = _loaders.endless(pictures, shuffle=True)
    images, labels = np.empty((BATCH, SIZE, SIZE, 3), np.uint8), np.empty(BATCH, np.int64)
    while True:
        for row, out in enumerate(images):
            image, labels[row] = next(shuffled)
            left, top, width, height = random_box(image.shape[1], image.shape[0])
            cv2.resize(image[top : top + height, left : left + width], (SIZE, SIZE), out)
            if random.random() < 0.5:
                cv2.flip(out, 1, out)
        yield {"image": images, "label": labels}


def check(root, output):
    """Check normalised crops of the photographs in `root`."""
    labels = output["label"].ravel()
    _check_colours(_photos.listing(root), checked_levels(output["image"], labels), labels)


def checked_levels(images, labels):
    """Normalised crops as levels, indexed row, height, width, channel."""
    assert images.dtype == np.float32, f"images are {images.dtype}"
    assert images.shape == (len(labels), 3, SIZE, SIZE), f"images have the shape {images.shape}"
    levels = levels_of(images)
    assert levels.min() > -1 and levels.max() < 256, "pixels are out of range"
    return levels


def check_crops(photos, output):
    """Check uint8 crops of `photos`, which are paths with labels."""
    images, labels = output["image"], output["label"].ravel()
    assert images.dtype == np.uint8, f"images are {images.dtype}"
    assert images.shape == (len(labels), SIZE, SIZE, 3), f"images have the shape {images.shape}"
    _check_colours(photos, images, labels)


def _check_colours(photos, levels, labels):
    """Wherever a crop falls, its colours occur in a photograph with its label.

    A wrong label, channel order, layout or normalisation breaks that.
    """
    share = known_colours(photos, levels[:24], labels).mean()
    assert share > 0.97, f"only {share:.0%} of pixels have a colour of their photograph"


def known_colours(photos, levels, labels):
    """For each image, the share of its pixels whose colour occurs in a photograph with its label."""
    assert set(labels.tolist()) <= {label for _, label in photos}, "labels are out of range"
    assert (np.diff(labels[:BATCH]) < 0).any(), "samples are not shuffled"
    shares = []
    for image, label in zip(levels, labels, strict=False):
        known = np.zeros(16**3, bool)
        for path in (path for path, other in photos if other == label):
            known |= _palette(os.path.realpath(path))
        shares.append(known[_colours(image)].mean())
    return np.array(shares)


def check_resize(root, antialias):
    """Hold the pipeline, with its random steps replaced by a resize, to Pillow and OpenCV."""
    import cv2
    from PIL import Image

    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    resize = T.Resize((SIZE, SIZE), antialias=antialias)
    steps = T.DecodeImage(), resize, T.Normalize(MEAN, STD), T.ChannelsFirst()
    (batch,) = hr.Pipeline(formats.ImageFolder(root)).take(BATCH).map(*steps).batch(BATCH)
    for image, (path, _) in zip(levels_of(batch["image"]), _photos.listing(root), strict=False):
        photo = _decode(path)
        if antialias:
            expected = np.asarray(Image.fromarray(photo).resize((SIZE, SIZE), Image.Resampling.BILINEAR))
        else:  # Pillow's resize always antialiases.
            expected = cv2.resize(photo, (SIZE, SIZE))
        error = np.abs(image - expected).mean()
        assert error <= 1.5, f"{path} is {error:.2f} levels from the reference"


def _decode(path):
    from PIL import Image

    return np.asarray(Image.open(path).convert("RGB"))


@cache
def _palette(path):
    pixels, known = _decode(path), np.zeros(16**3, bool)
    step = 1 + max(pixels.shape) // 2000
    known[_colours(pixels[::step, ::step])] = True
    return known


def levels_of(images):
    return images.transpose(0, 2, 3, 1) * np.float32(STD) + np.float32(MEAN)


def _colours(pixels):
    return (np.rint(pixels).clip(0, 255).astype(np.intp) >> 4) @ [256, 16, 1]
