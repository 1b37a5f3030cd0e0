"""The ImageNet training recipe with an antialiased resize, the default of headrace and of torchvision."""

from functools import partial

from harness import Workload

from workloads import _augment, _loaders, _photos
from workloads._augment import BATCH, MEAN, SIZE, STD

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
    import torch
    from torchvision import io
    from torchvision.transforms import v2

    # torchvision's advice for speed: v2, on tensors, resized while they are still uint8.
    crop, flip = v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()
    mean, gain = torch.tensor(MEAN).view(3, 1, 1), 1 / torch.tensor(STD).view(3, 1, 1)

    def load(photo):
        path, label = photo
        image = flip(crop(io.decode_image(path, io.ImageReadMode.RGB)))
        return {"image": image.float().sub_(mean).mul_(gain).contiguous(), "label": label}

    return _loaders.torch_loader(load, _photos.listing(root), BATCH, shuffle=True)
