"""Chains of transforms that the CUDA kernels must draw as the CPU's do, with the input for each."""

import numpy as np

from headrace import transforms as T

NORMALIZE = T.Normalize([120, 110, 100], [60, 55, 50])
MEAN_IMAGE = np.random.default_rng(1).random((12, 20, 3)) * 255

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
}


def images(case, count=10):
    shape, dtype, _ = CASES[case]
    return np.random.default_rng(0).integers(0, 256, (count, *shape)).astype(dtype)
