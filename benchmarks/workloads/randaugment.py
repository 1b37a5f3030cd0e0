"""`jpeg` with RandAugment, as vision transformers are trained."""

import random
from functools import partial

import numpy as np
from harness import Workload

from workloads import _augment, _loaders, _opencv_tones, _photos, jpeg
from workloads._augment import BATCH, MEAN, RATIO, SCALE, SIZE, STD

OPERATIONS, MAGNITUDE = 2, 9
SHARE = MAGNITUDE / 30
SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13


def check(root, output):
    labels = output["label"].ravel()
    levels = _augment.checked_levels(output["image"], labels)
    # Five operations in fourteen move the image, and most of those leave a black corner.
    filled = (levels[:, [0, 0, -1, -1], [0, -1, 0, -1]] < 0.5).all(axis=2).any(axis=1)
    assert 0.35 < filled.mean() < 0.8, f"{filled.mean():.0%} of images have a black corner"
    known = _augment.known_colours(_photos.listing(root), levels, labels)[~filled] > 0.97
    assert 0.2 < known.mean() < 0.95, f"{known.mean():.0%} of unmoved images keep their colours"


workload = Workload(
    "`jpeg` with RandAugment after the flip: 2 operations at magnitude 9 of 30, nearest, black fill.",
    check,
    data=_photos.build,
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
        .map(T.RandAugment(OPERATIONS, MAGNITUDE), T.Normalize(MEAN, STD), T.ChannelsFirst())
        .batch(BATCH)
        .repeat()
    )


@workload.peer("dali")
def dali(root):
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    paths, labels = map(list, zip(*_photos.listing(root), strict=True))
    options = {"fill_value": 0, "interp_type": types.INTERP_NN}

    def graph():
        data, label = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        image = fn.decoders.image_random_crop(data, random_area=SCALE, random_aspect_ratio=RATIO)
        size = {"size": (SIZE, SIZE), "interp_type": types.INTERP_LINEAR, "antialias": False}
        image = fn.flip(fn.resize(image, **size), horizontal=fn.random.coin_flip())
        image = rand_augment(image, OPERATIONS, MAGNITUDE, shape=(SIZE, SIZE), **options)
        return {"image": fn.crop_mirror_normalize(image, mean=MEAN, std=STD), "label": label}

    return _loaders.dali_loader(graph, BATCH, conditionals=True)


@workload.peer("torchvision", environment="torch")
def torchvision(root):
    from torchvision.transforms import v2

    return _augment.torchvision_loader(root, ["image"], v2.RandAugment(OPERATIONS, MAGNITUDE))


def operate_with_opencv(image):
    import cv2

    amount = random.choice((-SHARE, SHARE))
    shear, shift, factor = 0.3 * amount, int(150 / 331 * SIZE * amount), 1 + 0.9 * amount
    match random.randrange(14):
        case 0:
            return image
        case 1:
            matrix = [[1, shear, 0], [0, 1, 0]]
        case 2:
            matrix = [[1, 0, 0], [shear, 1, 0]]
        case 3:
            matrix = [[1, 0, shift], [0, 1, 0]]
        case 4:
            matrix = [[1, 0, 0], [0, 1, shift]]
        case 5:
            matrix = cv2.getRotationMatrix2D((SIZE / 2 - 0.5,) * 2, 30 * amount, 1)
        case 6:
            return _opencv_tones.brightness(image, factor)
        case 7:
            return _opencv_tones.saturation(image, factor)
        case 8:
            return _opencv_tones.contrast(image, factor)
        case 9:
            return cv2.filter2D(image, -1, (1 - factor) * SMOOTH + factor * np.diag([0, 1, 0]))
        case 10:
            return image & (0xFF00 >> round(8 - 4 * SHARE) & 0xFF)
        case 11:
            levels = _opencv_tones.LEVELS
            return cv2.LUT(image, np.where(levels >= 255 * (1 - SHARE), ~levels, levels), dst=image)
        case 12:
            stretch = partial(cv2.normalize, dst=None, alpha=0, beta=255, norm_type=cv2.NORM_MINMAX)
            return cv2.merge(list(map(stretch, cv2.split(image))))
        case 13:
            return cv2.merge(list(map(cv2.equalizeHist, cv2.split(image))))
    return cv2.warpAffine(image, np.array(matrix, float), (SIZE, SIZE), flags=cv2.INTER_NEAREST)


def load_with_opencv(photo):
    image, label = jpeg.crop_with_opencv(photo).values()
    for _ in range(OPERATIONS):
        image = operate_with_opencv(image)
    return {"image": jpeg.normalise_with_opencv(image), "label": label}


@workload.peer("torch")
def torch(root):
    return _loaders.torch_loader(load_with_opencv, _photos.listing(root), BATCH, shuffle=True)
