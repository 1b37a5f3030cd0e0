"""Chains of transforms that the CUDA kernels must draw as the CPU's do, with the input for each."""

import numpy as np

from headrace import transforms as T

NORMALIZE = T.Normalize([120, 110, 100], [60, 55, 50])
MEAN_IMAGE = np.random.default_rng(1).random((12, 20, 3)) * 255
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.3)

# name: (the shape and dtype of an image, the transforms)
CASES = {
    "normalise": ((32, 32, 3), "uint8", [NORMALIZE, T.ChannelsFirst()]),
    "odd-half": ((15, 13, 3), "uint8", [T.Normalize(128, 64, dtype="float16"), T.ChannelsFirst()]),
    "crop-flip": ((21, 30, 3), "uint8", [T.RandomCrop((19, 25), padding=4), T.RandomFlip()]),
    "antialias": ((70, 90, 3), "uint8", [T.RandomResizedCrop(24), T.RandomFlip(), NORMALIZE]),
    "plain": ((70, 90, 1), "uint8", [T.Resize(33, antialias=False), T.CenterCrop(37)]),
    "bicubic": ((20, 31, 4), "float32", [T.Resize((41, 17), interpolation="bicubic"), T.ChannelsFirst()]),
    "mask": ((20, 31), "int64", [T.Resize(45, interpolation="nearest"), T.RandomFlip()]),
    "cifar": (
        (32, 32, 3),
        "uint8",
        [T.RandomCrop(24), T.RandomBrightness(63), T.RandomContrast(0.2, 1.8), T.Standardize()],
    ),
    "mean-image": (
        (12, 20, 3),
        "uint8",
        [T.SubtractMean(MEAN_IMAGE, 0.017), T.RandomCrop(9), T.RandomFlip(), T.ChannelsFirst()],
    ),
    "mean-values": (
        (12, 20, 3),
        "float32",
        [T.RandomCrop(9), T.RandomFlip(), T.SubtractMean([1.1, 2, 3], 0.3)],
    ),
    "clip": (
        (3, 21, 30, 3),
        "uint8",
        [T.RandomResizedCrop(9), T.RandomFlip(), T.Standardize(), T.ChannelsFirst()],
    ),
    "clip-jitter": ((3, 15, 21, 3), "uint8", [T.RandomCrop(9), JITTER, T.SubtractMean([1, 2, 3])]),
    "jitter": ((15, 21, 3), "uint8", [JITTER]),
    "jitter-grey": ((15, 21), "uint8", [JITTER]),
    "jitter-floats": ((15, 21, 3), "uint8", [T.Normalize(0, 255), T.ChannelsFirst(), JITTER]),
    "erase": ((15, 21, 3), "uint8", [T.RandomErasing(0.8, value=(1, 2, 3))]),
    "erase-noise": (
        (15, 21, 3),
        "uint8",
        [NORMALIZE, T.ChannelsFirst(), T.RandomErasing(0.8, value="random")],
    ),
}

MIXUP, CUTMIX = T.MixUp(num_classes=5, p=0.8), T.CutMix(num_classes=5, p=0.8)
JOINT = {"image": "image", "masks": "masks", "boxes": "xyxy"}

# name: transforms that go after the batch, for `labelled()`
BATCH_CASES = {
    "mixup": [MIXUP],
    "cutmix": [CUTMIX],
    "both-half": [T.Normalize(128, 64, dtype="float16"), T.ChannelsFirst(), MIXUP, CUTMIX],
    "switch": [T.RandomChoice([T.MixUp(num_classes=5, smoothing=0.1), T.CutMix(num_classes=5)])],
    "some-rows": [
        T.RandomApply([JITTER, T.RandomFlip()], 0.5),
        T.RandomChoice([T.Pad(2), T.Resize((19, 25))]),
    ],
    "views": [T.Views(a=[T.RandomResizedCrop(9), JITTER], b=[T.Resize(9, max_size=11), NORMALIZE])],
    "joint": [T.RandomResizedCrop(9, field=JOINT), T.RandomFlip(field=JOINT)],
}


def labelled(count=10, *, annotated=False):
    rng = np.random.default_rng(0)
    columns = {
        "image": rng.integers(0, 256, (count, 15, 21, 3), np.uint8),
        "label": np.arange(count) % 5,
        "masks": rng.random((count, 2, 15, 21)) < 0.5,
        "boxes": np.sort(rng.random((count, 2, 4)) * 15),
    }
    return columns if annotated else {name: columns[name] for name in ("image", "label")}


def images(case, count=10):
    shape, dtype, _ = CASES[case]
    return np.random.default_rng(0).integers(0, 256, (count, *shape)).astype(dtype)
