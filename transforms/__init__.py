"""Transforms of images and tokens. A pipeline fuses neighbours, so that each pixel is stored once."""

from headrace.transforms.apply import Apply
from headrace.transforms.augment import ColorJitter, CutMix, MixUp, RandomErasing
from headrace.transforms.boxes import SanitizeBoxes
from headrace.transforms.decode import DecodeImage
from headrace.transforms.geometry import (
    CenterCrop,
    ChannelsFirst,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    Resize,
)
from headrace.transforms.intensity import (
    Normalize,
    RandomBrightness,
    RandomContrast,
    Standardize,
    SubtractMean,
)
from headrace.transforms.tokens import CausalLabels, PaddingFree
from headrace.transforms.transform import Transform

__all__ = [
    "Apply",
    "CausalLabels",
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "CutMix",
    "DecodeImage",
    "MixUp",
    "Normalize",
    "Pad",
    "PaddingFree",
    "RandomBrightness",
    "RandomContrast",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "SanitizeBoxes",
    "Standardize",
    "SubtractMean",
    "Transform",
]
