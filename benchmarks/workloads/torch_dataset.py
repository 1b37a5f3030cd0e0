"""A torch `Dataset` as people write it, with `hr.Loader` or `hr.DataLoader` in place of torch's."""

import numpy as np
from harness import Workload

from workloads import _fashion, _loaders

BATCH = 64


def dataset():
    import torch

    class Pictures(torch.utils.data.Dataset):
        def __init__(self):
            images, labels = _fashion.records()
            self.images, self.labels = torch.tensor(images), labels.tolist()

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return {
                "image": (self.images[index].unsqueeze(0).float() - 128) / 64,
                "label": self.labels[index],
            }

    return Pictures()


def check(_, output):
    images, labels = _fashion.records()
    assert len(output["label"]) == 2 * BATCH, f"{len(output['label'])} rows in two batches"
    assert (output["label"] != labels[: 2 * BATCH]).any(), "samples are not shuffled"
    _fashion.check_rows(output["image"], output["label"], (images[:, None].astype(np.float32) - 128) / 64)


workload = Workload(
    "A torch `Dataset` of 60,000 small pictures in a tensor, which normalises one in `__getitem__`: shuffle, "
    "batch 64, as tensors.",
    check,
    group="varied",
)


@workload.headrace
def headrace(_):
    import headrace as hr

    with hr.Loader(hr.Pipeline(dataset()).shuffle().batch(BATCH)) as loader:
        while True:
            yield from loader


@workload.peer("torch")
def torch_workers(_, **options):
    pictures = dataset()
    ids = range(len(pictures))
    return _loaders.torch_loader(pictures.__getitem__, ids, BATCH, shuffle=True, **options)


@workload.peer("torch-inline", environment="torch")
def torch_inline(path):
    return torch_workers(path, processes=False)


@workload.variant("hr.DataLoader")
def dataloader(path):
    return torch_workers(path, ours=True)


@workload.variant("hr.DataLoader-inline")
def dataloader_inline(path):
    return torch_workers(path, processes=False, ours=True)
