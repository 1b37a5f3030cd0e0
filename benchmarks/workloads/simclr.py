"""SimCLR's recipe: two strongly changed views of each photograph."""

import math
import random

import numpy as np
from harness import Workload

from workloads import _augment, _loaders, _opencv_tones, _photos, jpeg
from workloads._augment import BATCH, MEAN, RATIO, SCALE, SIZE, STD

VIEWS = "first", "second"
SPREAD, HUE, JITTERED = 0.8, 0.2, 0.8
GREY = 0.2
KERNEL, SIGMA, BLURRED = 23, (0.1, 2.0), 0.5


def check(root, output):
    labels = output["label"].ravel()
    views = [_augment.checked_levels(output[name], labels) for name in VIEWS]
    assert (np.abs(views[0] - views[1]).max(axis=(1, 2, 3)) > 2).all(), "the two views are the same"
    for levels in views:
        grey = np.ptp(levels[:, ::8, ::8], axis=3).max(axis=(1, 2)) < 1.5
        assert 0.06 < grey.mean() < 0.45, f"{grey.mean():.0%} of views are grey"
        known = _augment.known_colours(_photos.listing(root), levels, labels)[~grey] > 0.97
        assert 0.4 < known.mean() < 0.85, f"{known.mean():.0%} of coloured views keep their colours"


workload = Workload(
    "Two views of each photograph: random resized crop 224 (bilinear, no antialias), flip, colour jitter "
    "(p 0.8), grey (0.2), blur of 23 (0.5), normalise, float32 NCHW, batch 64. An item is a photograph.",
    check,
    data=_photos.build,
    stretch=2,
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    view = [
        T.RandomResizedCrop(SIZE, antialias=False),
        T.RandomFlip(),
        T.RandomApply([T.ColorJitter(SPREAD, SPREAD, SPREAD, HUE)], JITTERED),
        T.RandomGrayscale(GREY),
        T.RandomApply([T.GaussianBlur(KERNEL, SIGMA)], BLURRED),
        T.Normalize(MEAN, STD),
        T.ChannelsFirst(),
    ]
    photos = hr.Pipeline(formats.ImageFolder(root)).shuffle()
    return photos.map(T.DecodeImage(), T.Views(**dict.fromkeys(VIEWS, view))).batch(BATCH).repeat()


@workload.peer("dali")
def dali(root):
    from nvidia.dali import fn, types

    paths, labels = map(list, zip(*_photos.listing(root), strict=True))
    crop = {"random_area": SCALE, "random_aspect_ratio": RATIO, "interp_type": types.INTERP_LINEAR}

    def factor():
        return fn.random.uniform(range=(1 - SPREAD, 1 + SPREAD))

    def view(photo):
        image = fn.random_resized_crop(photo, size=(SIZE, SIZE), antialias=False, **crop)
        if fn.random.coin_flip(probability=JITTERED):  # One pass, in a fixed order.
            hue = fn.random.uniform(range=(-360 * HUE, 360 * HUE))
            image = fn.color_twist(
                image, brightness=factor(), contrast=factor(), saturation=factor(), hue=hue
            )
        if fn.random.coin_flip(probability=GREY):
            image = fn.saturation(image, saturation=0)
        if fn.random.coin_flip(probability=BLURRED):  # Its own window is three deviations, and so less work.
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=SIGMA))
        return fn.crop_mirror_normalize(image, mean=MEAN, std=STD, mirror=fn.random.coin_flip())

    def graph():
        data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        photo = fn.decoders.image(data, adjust_orientation=False)
        return {"first": view(photo), "second": view(photo), "label": label}

    return _loaders.dali_loader(graph, BATCH, conditionals=True)


@workload.peer("torchvision", environment="torch")
def torchvision(root):
    from torchvision.transforms import v2

    return _augment.torchvision_loader(
        root,
        VIEWS,
        v2.RandomApply([v2.ColorJitter(SPREAD, SPREAD, SPREAD, HUE)], JITTERED),
        v2.RandomGrayscale(GREY),
        v2.RandomApply([v2.GaussianBlur(KERNEL, SIGMA)], BLURRED),
    )


def view_with_opencv(photo):
    import cv2

    image, tones = jpeg.view_with_opencv(photo), _opencv_tones
    if random.random() < JITTERED:
        for change in random.sample([tones.brightness, tones.contrast, tones.saturation, tones.hue], 4):
            bounds = (-HUE, HUE) if change is tones.hue else (1 - SPREAD, 1 + SPREAD)
            image = change(image, random.uniform(*bounds))
    if random.random() < GREY:
        image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    if random.random() < BLURRED:
        # Without the taps that change nothing, as in headrace. This is quicker than `cv2.GaussianBlur`.
        sigma = random.uniform(*SIGMA)
        taps = cv2.getGaussianKernel(min(2 * math.ceil(4 * sigma - 0.5) + 1, KERNEL), sigma, cv2.CV_32F)
        image = cv2.sepFilter2D(image, -1, taps, taps)
    return jpeg.normalise_with_opencv(image)


def load_with_opencv(photo):
    image = jpeg.decode_with_opencv(photo)
    return {**{name: view_with_opencv(image) for name in VIEWS}, "label": photo[1]}


@workload.peer("torch")
def torch(root):
    return _loaders.torch_loader(load_with_opencv, _photos.listing(root), BATCH, shuffle=True)
