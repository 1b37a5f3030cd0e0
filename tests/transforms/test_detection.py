"""Padding, `Resize(max_size=)` and `SanitizeBoxes`, against torchvision's v2."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from running import collect

import headrace as hr
from headrace import transforms as T

JOINT = {"image": "image", "seg": "mask", "masks": "masks", "boxes": "xyxy"}
NO_BOXES = JOINT | {"boxes": None}
MODES = ["constant", "edge", "reflect", "symmetric"]


@pytest.fixture(scope="module")
def v2():
    return pytest.importorskip("torchvision.transforms.v2")


def scene(seed=0, height=20, width=30, count=3):
    rng = np.random.default_rng(seed)
    corners = np.sort(rng.random((count, 2, 2)) * (width, height), axis=1)
    return {
        "image": rng.integers(1, 256, (height, width, 3), "u1"),
        "seg": rng.integers(1, 21, (height, width), "u1"),
        "masks": rng.integers(0, 2, (count, height, width), "u1"),
        "boxes": corners.reshape(-1, 4).astype("f4"),
        "labels": np.arange(count),
    }


def fields_for(mode):
    return JOINT if mode == "constant" else NO_BOXES


def as_tensors(sample, names=(*JOINT, "labels")):
    import torch
    from torchvision import tv_tensors

    tensors = {
        "image": tv_tensors.Image(sample["image"].transpose(2, 0, 1)),
        "seg": tv_tensors.Mask(sample["seg"]),
        "masks": tv_tensors.Mask(sample["masks"]),
        "boxes": tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=sample["seg"].shape),
        "labels": torch.tensor(sample["labels"]),
    }
    return {name: tensors[name] for name in names if names is not NO_BOXES or name != "boxes"}


def assert_same(ours, theirs):
    for name, value in theirs.items():
        expected = value.numpy().transpose(1, 2, 0) if name == "image" else value.numpy()
        assert_array_equal(ours[name], expected, name, strict=True)


def assert_all_equal(ours, expected):
    for one, other in zip(ours, expected, strict=True):
        for name in other:
            assert_array_equal(one[name], other[name], name, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("padding", [0, 3, [2], (1, 4), (1, 2, 3, 4), (-2, 3, 0, -4)])
def test_pad_equals_torchvisions(v2, padding, mode):
    field = fields_for(mode)
    theirs = v2.Pad(padding, 0, mode)(as_tensors(scene(), field))
    assert_same(T.Pad(padding, 0, mode, field=field)(scene()), theirs)


def test_each_field_has_its_own_fill(v2):
    from torchvision.tv_tensors import Image, Mask

    pad = T.Pad((1, 2, 3, 4), {"image": (124, 116, 104), "seg": 255, "masks": 255}, field=JOINT)
    assert_same(pad(scene()), v2.Pad((1, 2, 3, 4), {Image: (124, 116, 104), Mask: 255})(as_tensors(scene())))
    assert_same(
        T.Pad(2, dict.fromkeys(["image", "seg", "masks"], 7), field=JOINT)(scene()),
        v2.Pad(2, 7)(as_tensors(scene())),
    )
    padded = T.Pad(1, {"seg": 255}, field=JOINT)(scene())
    assert (
        (padded["seg"][0] == 255).all() and not padded["image"][0].any() and not padded["masks"][:, 0].any()
    )


@pytest.mark.parametrize("kind", ["mask", "masks"])
@pytest.mark.parametrize(
    "build",
    [T.Pad, T.CenterCrop, T.RandomCrop, T.RandomAffine, T.RandomRotation, T.RandAugment, T.TrivialAugment],
)
def test_a_fill_for_the_image_never_reaches_a_mask(build, kind):
    with pytest.raises(ValueError, match=r"into \['seg'\], as a class.*fill={'image': 114}"):
        build(4, fill=114, field={"image": "image", "seg": kind})


def test_center_crop_fills_only_what_is_outside_the_image():
    seg = scene()["seg"].astype("i8")
    cropped = T.CenterCrop((24, 10), fill=-100, field={"seg": "mask"})({"seg": seg})["seg"]
    assert_array_equal(cropped, np.pad(seg[:, 10:20], ((2, 2), (0, 0)), constant_values=-100), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_random_crop_gives_torchvisions_crops_as_often(v2, mode):
    import torch

    options = {
        "padding": (1, 0),
        "pad_if_needed": True,
        "fill": 9 * (mode == "constant"),
        "padding_mode": mode,
    }
    sample, crop = scene(height=4, width=5), v2.RandomCrop((6, 5), **options)
    torch.manual_seed(0)
    theirs = {
        it["seg"].numpy().tobytes(): it
        for it in (crop(as_tensors(sample, fields_for(mode))) for _ in range(90))
    }
    options["fill"] = dict.fromkeys(["image", "seg", "masks"], options["fill"])
    ours = collect(hr.Pipeline([sample] * 360).map(T.RandomCrop((6, 5), **options, field=fields_for(mode))))
    counts = Counter(it["seg"].tobytes() for it in ours)
    assert counts.keys() == theirs.keys() and len(counts) == 9
    assert all(20 < count < 60 for count in counts.values())
    for it in ours[:40]:
        expected = dict(theirs[it["seg"].tobytes()])
        if mode == "constant":
            assert_allclose(it["boxes"], expected.pop("boxes"), atol=1e-5)
        assert_same(it, expected)


@pytest.mark.parametrize(("size", "most"), [(16, 20), (16, 100), (40, 53), (None, 25), (None, 64)])
@pytest.mark.parametrize("shape", [(20, 30), (47, 13), (31, 31), (7, 50)])
def test_max_size_equals_torchvisions(v2, shape, size, most):
    sample = scene(0, *shape)
    ours = T.Resize(size, max_size=most, field=JOINT)(sample)
    theirs = v2.Resize(size, max_size=most)(as_tensors(sample))
    assert ours["masks"].shape == theirs["masks"].shape
    assert_allclose(ours["image"].transpose(2, 0, 1).astype(int), theirs["image"], atol=1)
    assert_allclose(ours["boxes"], theirs["boxes"], atol=1e-4)


@pytest.mark.parametrize("limits", [(), (3,), (1, 40), (100,)])
def test_sanitize_keeps_what_torchvision_keeps(v2, limits):
    sample = scene(count=60)
    sample["boxes"][:7] = [
        *([-1, 0, 9, 9], [0, 0, 31, 9], [0, 0, 9, 21], [9, 9, 2, 2]),
        *([0, 0, 30, 20], [4, 4, 5, 5], [0, np.nan, 9, 9]),
    ]
    theirs = v2.SanitizeBoundingBoxes(*limits)(as_tensors(sample))
    assert_same(T.SanitizeBoxes(*limits, field=JOINT)(sample), theirs)
    usual = [name for name in sample if name != "seg"]
    kept = T.SanitizeBoxes(*limits)({name: sample[name] for name in usual})
    assert_same(kept, {name: theirs[name] for name in usual})
    for name, tensor in T.SanitizeBoxes(*limits, field=JOINT)(as_tensors(sample)).items():
        assert type(tensor) is type(theirs[name]) and tensor.equal(theirs[name])


def test_sanitize_drops_from_every_field_with_a_value_for_each_box():
    boxes = np.array([[5, 5, 2, 2], [1, 1, 4, 4]], "u1")
    sample = {
        "image": scene()["image"],
        "boxes": boxes,
        "labels": [7, 8],
        "iscrowd": [0, 1],
        "names": ["a", "b"],
    }
    kept = T.SanitizeBoxes()(sample)
    assert (kept["labels"].tolist(), kept["iscrowd"].tolist(), kept["names"]) == ([8], [1], ["a", "b"])
    assert T.SanitizeBoxes(labels_getter=["labels", "names"])(sample)["names"] == ["b"]
    assert T.SanitizeBoxes(labels_getter=None)(sample)["labels"] == [7, 8]
    with pytest.raises(ValueError, match="'labels' must have a value for each of 2 boxes"):
        T.SanitizeBoxes()(sample | {"labels": [7]})
    with pytest.raises(ValueError, match="no field 'labels'"):
        T.SanitizeBoxes()({"image": sample["image"], "boxes": boxes})


def test_samples_with_empty_lists_pad_into_a_batch():
    samples = [scene() | {"boxes": [], "labels": [], "masks": []}, scene(count=1) | {"boxes": [[1, 1, 5, 5]]}]
    pipe = hr.Pipeline(samples).map(T.SanitizeBoxes(field=JOINT))
    (batch,) = collect(pipe.batch(2, pad_value={"boxes": 0, "labels": -1, "masks": 0}))
    assert_array_equal(batch["labels"], [[-1], [0]], strict=True)
    assert batch["masks"].shape == (2, 1, 20, 30)


CHAINS = [
    [T.RandomFlip(field=JOINT), T.Pad((1, 2, 3, 4), {"image": (1, 2, 3), "seg": 255}, field=JOINT)],
    [
        T.Pad(5, field=JOINT),
        T.RandomFlip(field=JOINT),
        T.RandomCrop(40, 9, fill={"image": 3, "seg": 3}, field=JOINT),
    ],
    [T.Resize(16, max_size=22, field=JOINT), T.CenterCrop(20, fill={"seg": 255}, field=JOINT)],
    [
        T.Pad(4, {"image": 114}, field=JOINT),
        T.RandomResizedCrop(16, field=JOINT),
        T.SanitizeBoxes(2, field=JOINT),
    ],
    [T.Normalize(128, 64), T.Pad(2, {"image": -1.5}, field=JOINT), T.RandomFlip(field=JOINT)],
    [
        T.RandomCrop(16, 4, padding_mode="reflect", field=NO_BOXES),
        T.SanitizeBoxes(field=JOINT),
        T.Normalize(128, 64),
    ],
    [T.ChannelsFirst(), T.Pad(3, {"image": (1, 2, 3)}, field=JOINT), T.SanitizeBoxes(field=JOINT)],
]


@pytest.mark.parametrize("chain", CHAINS)
def test_fused_equals_unfused(chain):
    apart = samples = hr.Pipeline([scene(seed, 20 + seed % 3, 30, seed % 4) for seed in range(12)])
    for step in chain:
        apart = apart.map(step, lambda sample: sample)
    assert_all_equal(collect(samples.map(*chain)), collect(apart))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: T.Pad((1, 2, 3)), "padding"),
        (lambda: T.Pad(()), "padding"),
        (lambda: T.Pad(1.5), "padding"),
        (lambda: T.Pad(1, "white"), "fill"),
        (lambda: T.Pad(1, {"mask": 255}, field=JOINT), "fill may name only"),
        (lambda: T.Pad(1, (1, 2, 3), field=JOINT), "one number for the mask 'seg'"),
        (lambda: T.Pad(1, padding_mode="wrap"), "padding_mode"),
        (lambda: T.Pad(1, padding_mode="reflect", field=JOINT), "without their boxes"),
        (lambda: T.Pad(1, -1)(scene()["image"]), "fill=-1 does not fit the field 'image'"),
        (lambda: T.Pad(1, (1, 2))(scene()["image"]), "3 channel"),
        (lambda: T.Pad(-10)(scene()["image"]), "at least 1"),
        (lambda: T.Resize(8, max_size=8), "max_size"),
        (lambda: T.Resize((8, 8), max_size=9), "max_size"),
        (lambda: T.SanitizeBoxes(0), "min_size"),
        (lambda: T.SanitizeBoxes(labels_getter=len), "labels_getter"),
        (lambda: T.SanitizeBoxes(field={"image": "image"}), "one field of boxes"),
    ],
)
def test_bad_arguments_are_refused(make, said):
    with pytest.raises(ValueError, match=said):
        make()


def test_only_padding_with_zeros_may_follow_to_device():
    steps = (
        T.Pad(1, 9),
        T.Pad(1, padding_mode="edge"),
        T.RandomCrop(4, fill=1),
        T.CenterCrop(4, fill=(0, 1, 0)),
    )
    assert all(step.needs_host for step in [*steps, T.SanitizeBoxes()])
    assert not any(step.needs_host for step in [T.Pad(1, {"image": 0}), T.RandomCrop(4, pad_if_needed=True)])


@pytest.mark.parametrize("slant", [{"degrees": (30, 30)}, {"degrees": 0, "shear": (20, 20)}])
def test_a_box_that_a_crop_cut_away_gains_no_area_when_it_is_slanted(slant):
    joint = {"image": "image", "boxes": "xyxy"}
    sample = {
        "image": np.zeros((90, 90), "u1"),
        "boxes": [[0, 30, 9, 60], [40, 40, 50, 50]],
        "labels": [1, 2],
    }
    steps = T.CenterCrop(50, field=joint), T.RandomAffine(**slant, field=joint), T.SanitizeBoxes()
    (kept,) = collect(hr.Pipeline([sample]).map(*steps))
    assert kept["labels"].tolist() == [2]
