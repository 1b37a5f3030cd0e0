"""No transform moves an image and leaves its boxes or masks behind, unless it is told to."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from running import collect

import headrace as hr
from headrace import transforms as T

IMAGE = np.arange(6 * 8 * 3, dtype="u1").reshape(6, 8, 3)
BOXES = np.float32([[1, 1, 3, 4]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("boxes", BOXES),
        ("boxes", []),
        ("gtBbox", [1, 1, 3, 4]),
        ("target.bboxes", [[1, 1, 3, 4]]),
        ("keypoints", np.zeros((1, 17, 3))),
        ("masks", np.zeros((0, 6, 8))),
        ("gt_mask", np.zeros((3, 4))),
        ("seg.png", b"a file"),
        ("segmentation", [[0, 0, 4, 0, 4, 4]]),
        ("label", np.zeros((6, 8), "u1")),
        ("annotation", Image.new("P", (8, 6))),
        ("objects", {"bbox": [[1, 1, 3, 4]], "category": [7]}),
        ("target", [{"bbox": [1, 1, 3, 4]}]),
    ],
)
def test_an_annotation_is_refused_unless_it_is_left_alone(name, value):
    sample = {"image": IMAGE, name: value}
    with pytest.raises(ValueError, match=rf"RandomFlip would leave \['{name}'\].*'{name}': KIND"):
        T.RandomFlip(1)(sample)
    flipped = T.RandomFlip(1, field={"image": "image", name: None})(sample)
    assert_array_equal(flipped["image"], IMAGE[:, ::-1])
    np.testing.assert_equal(flipped[name], value)


def test_other_fields_need_no_mention():
    others = {
        "attention_mask": np.ones(9, int),
        "token_mask": [1, 1, 0],
        "num_boxes": 3,
        "box_labels": np.arange(4),
        "mailbox": [1, 2, 3, 4],
        "mask": "masks/a.png",
        "second": IMAGE,
        "table": np.zeros((8, 6)),
        "json": {"tags": ["a"], "size": (6, 8)},
    }
    (flipped,) = collect(hr.Pipeline([{"image": IMAGE, **others}]).map(T.RandomFlip(1)))
    np.testing.assert_equal(flipped, {"image": IMAGE[:, ::-1], **others})


def test_torchvisions_annotations_are_known_by_their_class():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(6, 8))
    for value in boxes, tv_tensors.Mask(np.zeros((2, 6, 8), "u1")), {"found": boxes}:
        with pytest.raises(hr.SampleError, match=r"would leave \[1\]"):
            collect(hr.Pipeline([(IMAGE, value)] * 3).map(T.Resize(4, field=0)))


MOVING = [
    *(T.Resize(4), T.RandomResizedCrop(4), T.CenterCrop(4), T.RandomCrop(4), T.Pad(1), T.RandomAffine(9)),
    *(T.RandomRotation(9), T.RandAugment(), T.TrivialAugment(), T.RandomApply([T.RandomFlip()], p=0)),
    T.RandomChoice([T.RandomGrayscale(), [T.RandomApply([T.Pad(1)])]]),
    T.Views(first=[T.RandomFlip()], second=[]),
    T.SanitizeBoxes(labels_getter=None, field="other"),
    T.MixUp(num_classes=2),
    T.RandomChoice([T.CutMix(num_classes=2)]),
]


@pytest.mark.parametrize("transform", MOVING, ids=lambda it: type(it).__name__)
def test_every_transform_that_moves_pixels_checks(transform):
    columns = {"image": [IMAGE] * 2, "label": [0, 1], "boxes": [BOXES] * 2, "other": [BOXES] * 2}
    with pytest.raises(ValueError, match=r"\['boxes'\]"):
        transform({name: np.array(column) for name, column in columns.items()})


def test_a_cached_mask_is_noticed():
    cached = hr.Pipeline([{"image": IMAGE, "target": IMAGE[..., 0].copy()}] * 3).cache()
    collect(cached)
    with pytest.raises(hr.SampleError, match=r"would leave \['target'\]"):
        collect(cached.map(T.CenterCrop(4)))


def test_views_and_containers_leave_a_field_alone():
    flip = T.RandomFlip(1, field={"image": "image", "boxes": None})
    for transform in T.Views(image=[flip]), T.RandomApply([flip], p=1):
        result = transform({"image": IMAGE, "boxes": BOXES})
        np.testing.assert_equal(result, {"image": IMAGE[:, ::-1], "boxes": BOXES})
