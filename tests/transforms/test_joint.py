"""Joint geometry, as detection and segmentation use it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from running import collect

import headrace as hr
from headrace import transforms as T

JOINT = {"image": "image", "seg": "mask", "masks": "masks", "boxes": "xyxy"}
STEPS = (
    T.RandomCrop((36, 44), padding=4, field=JOINT),
    T.RandomFlip(field=JOINT),
    T.RandomResizedCrop((50, 60), scale=(0.4, 1), field=JOINT),
)


def scene(index, dtype="uint8"):
    """`index % 4` objects that do not overlap. With none, the lists are empty, as annotations have them."""
    boxes = [[2 + 15 * n, 3 + 5 * n, 14 + 15 * n, 20 + 9 * n] for n in range(index % 4)]
    masks = np.zeros((len(boxes), 40 + index % 3, 50), dtype)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = 1
    seg = masks.any(axis=0).astype(dtype)
    return {"image": np.dstack([seg] * 3).astype("u1"), "seg": seg, "masks": masks, "boxes": boxes}


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "uint32", "int64"])
def test_each_object_keeps_its_mask_and_its_box(dtype):
    for index, moved in enumerate(collect(hr.Pipeline([scene(i, dtype) for i in range(24)]).map(*STEPS))):
        assert (moved["masks"].shape, moved["masks"].dtype) == ((index % 4, 50, 60), dtype)
        assert_array_equal(moved["masks"].any(axis=0).astype(dtype), moved["seg"], strict=True)
        for mask, box in zip(moved["masks"], moved["boxes"], strict=True):
            y, x = np.nonzero(mask)
            if len(y):
                assert_allclose(box, [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=0.51)
            else:
                assert (box[2:] - box[:2]).min() < 1


def test_varying_numbers_of_objects_pad_into_a_batch():
    moved = hr.Pipeline([scene(index) for index in range(4)]).map(*STEPS)
    (batch,) = collect(moved.batch(4, pad_value={"boxes": -1, "masks": 0}))
    assert (batch["boxes"].shape, batch["masks"].shape) == ((4, 3, 4), (4, 3, 50, 60))
    for count, sample in enumerate(collect(moved)):
        assert_array_equal(batch["boxes"][count, :count], sample["boxes"])
        assert (batch["boxes"][count, count:] == -1).all()


def test_a_padded_batch_moves_as_its_samples_do_and_padding_gets_no_area():
    scenes = [scene(index) for index in (3, 6, 9)]
    samples = hr.Pipeline([{**sample, "boxes": np.array(sample["boxes"])} for sample in scenes])
    (batch,) = collect(samples.batch(3, pad_value=0).map(*STEPS))
    for row, sample in enumerate(collect(samples.map(*STEPS))):
        count = len(sample["boxes"])
        assert_array_equal(batch["boxes"][row, :count], sample["boxes"])
        assert_array_equal(batch["masks"][row, :count], sample["masks"])
        assert_array_equal(batch["boxes"][row, count:, :2], batch["boxes"][row, count:, 2:])


def test_masks_may_be_an_empty_list_but_not_of_another_size():
    assert STEPS[2]({**scene(0), "masks": []})["masks"].shape == (0, 50, 60)
    with pytest.raises(ValueError, match=r"\(count, 40, 50\), not \(40, 50, 2\)"):
        STEPS[2]({**scene(0), "masks": np.zeros((40, 50, 2))})
