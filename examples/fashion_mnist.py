"""Train a small network on Fashion-MNIST twice: fed by hr.Loader, and fed by torch's DataLoader.

It needs torch, and the data's four files: `apt install dataset-fashion-mnist`, or give their folder.
"""

import argparse
import gzip
import os
import random
import time
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import headrace as hr
from headrace import formats
from headrace import transforms as T

BATCH = 128
MEAN, STD = 0.286, 0.353
TRIAL_STEPS = 60


def files(folder, split):
    return folder / f"{split}-images-idx3-ubyte.gz", folder / f"{split}-labels-idx1-ubyte.gz"


def headrace_loader(pipe):
    pipe = pipe.map(T.Normalize(MEAN, STD, scale=1 / 255), T.ChannelsFirst())
    return hr.Loader(pipe.select("image", "label").batch(BATCH))


def with_headrace(folder, epochs):
    pipe = hr.Pipeline(formats.Mnist(*files(folder, "train"))).shuffle()
    with headrace_loader(pipe.map(T.RandomCrop(28, padding=1), T.RandomFlip())) as loader:
        return train(loader, epochs)


class Fashion(Dataset):
    """The same work, a sample at a time from memory, as with torchvision but without its trip through PIL."""

    def __init__(self, images, labels):
        images, labels = (bytearray(gzip.decompress(file.read_bytes())) for file in (images, labels))
        self.images = torch.from_numpy(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28))
        self.labels = list(labels[8:])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = random.randint(0, 2), random.randint(0, 2)
        image = F.pad(self.images[index], (1, 1, 1, 1))[:, top : top + 28, left : left + 28]
        if random.random() < 0.5:
            image = image.flip(-1)
        return (image / 255 - MEAN) / STD, self.labels[index]


def data_loader(dataset, workers):
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def with_data_loader(folder, epochs, workers):
    random.seed(0)
    return train(data_loader(Fashion(*files(folder, "train")), workers), epochs)


def best_worker_count(folder):
    """Found by a short trial of real training with each. This also warms torch up for both timings."""
    dataset = Fashion(*files(folder, "train"))

    def seconds(workers):
        _, step = make_model(TRIAL_STEPS)
        ends = []
        for batch in islice(data_loader(dataset, workers), TRIAL_STEPS):
            step(*batch)
            ends.append(time.perf_counter())
        return ends[-1] - ends[len(ends) // 4]

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((count for count in (0, 1, 2, 4, 8) if count <= cores), key=seconds)


def make_model(steps):
    """The network, with the same first weights each time, and a function that trains it on one batch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)

    def step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()

    return model, step


def train(loader, epochs):
    model, step = make_model(epochs * len(loader))
    for _ in range(epochs):
        for images, labels in loader:
            step(images, labels)
    return model.eval()


@torch.no_grad()
def accuracy(model, folder):
    with headrace_loader(hr.Pipeline(formats.Mnist(*files(folder, "t10k")))) as loader:
        return torch.cat([model(images).argmax(1) == labels for images, labels in loader]).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    folder, epochs = options.folder, options.epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    for file in *files(folder, "train"), *files(folder, "t10k"):
        if not file.is_file():
            parser.error(f"{file} is missing. Install dataset-fashion-mnist, or give the data's folder")

    torch.set_num_threads(1)  # More would spin on the cores that the loaders need.
    workers = best_worker_count(folder)
    for name, fit in {
        "hr.Loader": lambda: with_headrace(folder, epochs),
        f"DataLoader(num_workers={workers})": lambda: with_data_loader(folder, epochs, workers),
    }.items():
        start = time.perf_counter()  # Reading the files and starting the workers count, for both.
        model = fit()
        seconds = time.perf_counter() - start
        print(f"{name}: {accuracy(model, folder):.1%} test accuracy, trained in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
