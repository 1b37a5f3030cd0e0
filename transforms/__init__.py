"""Image transforms. In a pipeline, neighbours are fused, so that each pixel is stored once."""

from headrace.transforms.apply import Apply
from headrace.transforms.decode import DecodeImage
from headrace.transforms.geometry import (
    CenterCrop,
    ChannelsFirst,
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

__all__ = [
    "Apply",
    "CenterCrop",
    "ChannelsFirst",
    "DecodeImage",
    "Normalize",
    "RandomBrightness",
    "RandomContrast",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
    "Standardize",
    "SubtractMean",
]
