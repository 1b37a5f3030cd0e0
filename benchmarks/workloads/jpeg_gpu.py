"""The `jpeg` recipe, delivered to a GPU."""

from harness import Workload

from workloads import _augment, _loaders, _photos
from workloads._augment import BATCH, MEAN, STD
from workloads.jpeg import crop_with_opencv, load_with_opencv

workload = Workload(
    "The `jpeg` workload, delivered to the GPU. `torch` normalises in its workers, and `torch-uint8` on the "
    "GPU; both use `pin_memory`.",
    _augment.check,
    data=_photos.build,
    gpu=True,
)


@workload.headrace
def headrace(root):
    return _augment.gpu_pipeline(root)


def pinned_batches(load, root):
    for batch in _loaders.torch_loader(load, _photos.listing(root), BATCH, shuffle=True, pin_memory=True):
        yield {name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}


@workload.peer("torch")
def torch_float(root):
    return pinned_batches(load_with_opencv, root)


@workload.peer("torch-uint8", environment="torch")
def torch_uint8(root):
    import torch

    mean, std = (torch.tensor(values, device="cuda")[:, None, None] for values in (MEAN, STD))
    for batch in pinned_batches(crop_with_opencv, root):
        yield {**batch, "image": (batch["image"].permute(0, 3, 1, 2).flip(1).contiguous() - mean) / std}
