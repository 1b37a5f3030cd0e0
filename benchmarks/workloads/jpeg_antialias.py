"""The ImageNet training recipe with an antialiased resize, the default of headrace and of torchvision."""

from functools import partial

from harness import Workload

from workloads import _augment, _photos

workload = Workload(
    "Shuffle, decode, random resized crop 224 (bilinear, antialiased), flip, normalise, float32 NCHW, "
    "batch 64.",
    _augment.check,
    partial(_augment.check_resize, antialias=True),
    _photos.build,
)


@workload.headrace
def headrace(root):
    return _augment.pipeline(root, antialias=True)


@workload.peer("torchvision", environment="torch")
def torchvision(root):
    return _augment.torchvision_loader(root, ["image"], antialias=True)
