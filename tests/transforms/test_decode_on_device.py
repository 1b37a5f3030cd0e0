"""Decoding, and any other step that needs host arrays, cannot follow the transfer."""

from functools import partial

import pytest

import headrace as hr
from headrace import transforms as T


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, sample):
        for transform in self.transforms:
            sample = transform(sample)
        return sample


DECODE, FLIP = T.DecodeImage(), T.RandomFlip()


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "auto"])
@pytest.mark.parametrize(
    "steps",
    [[DECODE], [FLIP, DECODE], [[DECODE, FLIP]], [Compose([FLIP, Compose([DECODE])])], [partial(DECODE)]],
)
def test_it_is_refused_when_the_pipeline_is_built(device, steps):
    with pytest.raises(ValueError, match=r"DecodeImage cannot run on the device\. Put it before to_device"):
        hr.Pipeline([{"image": b""}]).batch(1).to_device(device).prefetch(1).map(*steps)


@pytest.mark.parametrize(
    "step",
    [
        T.Apply(abs, pil=True),
        T.CausalLabels(),
        T.PaddingFree(),
        T.RandAugment(),
        T.RandomRotation(5),
        T.Pad(1, fill=255),
        T.RandomApply([FLIP, T.GaussianBlur(3)]),
        T.Views(grey=[T.RandomGrayscale()]),
    ],
)
def test_so_is_any_step_that_needs_the_host(step):
    with pytest.raises(ValueError, match=r"cannot run on the device\. Put it before to_device"):
        hr.Pipeline([{"image": b""}]).batch(1).to_device("auto").map(step)


def test_other_orders_are_taken():
    files = hr.Pipeline([{"image": b"P5 1 1 255 \x07"}])
    assert next(iter(files.to_device("cpu").map(DECODE)))["image"].tolist() == [[[7, 7, 7]]]
    assert "to_device" in repr(files.map(DECODE).batch(1).to_device("cuda").map(Compose([FLIP])))
