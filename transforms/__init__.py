"""Transforms of images and tokens. A pipeline fuses neighbours, so that each pixel is stored once."""

from headrace.transforms.affine import RandomAffine, RandomRotation
from headrace.transforms.apply import Apply
from headrace.transforms.audio import DecodeAudio
from headrace.transforms.augment import ColorJitter, CutMix, MixUp, RandomErasing
from headrace.transforms.boxes import SanitizeBoxes
from headrace.transforms.containers import RandomApply, RandomChoice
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
from headrace.transforms.policies import RandAugment, TrivialAugment
from headrace.transforms.retouch import GaussianBlur, RandomGrayscale, RandomSolarize
from headrace.transforms.tokens import CausalLabels, PaddingFree
from headrace.transforms.transform import Transform
from headrace.transforms.video import DecodeVideo
from headrace.transforms.views import Views

__all__ = [
    "Apply",
    "CausalLabels",
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "CutMix",
    "DecodeAudio",
    "DecodeImage",
    "DecodeVideo",
    "GaussianBlur",
    "MixUp",
    "Normalize",
    "Pad",
    "PaddingFree",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomBrightness",
    "RandomChoice",
    "RandomContrast",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "Resize",
    "SanitizeBoxes",
    "Standardize",
    "SubtractMean",
    "Transform",
    "TrivialAugment",
    "Views",
]
