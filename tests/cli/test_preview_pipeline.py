"""`headrace preview module:pipeline`."""

import sys

import numpy as np
import pytest
from command import decoded, refusal, result

PRELUDE = """
import numpy as np
import headrace as hr
from headrace import transforms as T

def scene(n):
    masks = np.zeros((n % 3, 40, 80), "u1")
    masks[:, 10:30, 20:60] = 1
    boxes = np.float32([[20, 10, 60, 30]] * (n % 3)).reshape(-1, 4)
    image = np.full((40, 80, 3), 100, "u1")
    return {"image": image, "boxes": boxes, "labels": np.arange(n % 3), "masks": masks}

scenes = hr.Pipeline([scene(n) for n in range(5)])
photos = hr.Pipeline([{"image": np.full((40, 80, 3), 50 * n, "u1"), "label": n} for n in range(5)])
tensors = lambda pipe: pipe.map(T.Normalize(100, 50), T.ChannelsFirst())
"""


@pytest.fixture
def reference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(expression):
        (tmp_path / "previewed.py").write_text(f"{PRELUDE}pipe = {expression}\nprint('loaded')")
        return "previewed:pipe"

    yield write
    sys.modules.pop("previewed", None)


@pytest.mark.parametrize(
    "expression",
    [
        "photos",
        "photos.batch(1)",
        "tensors(photos).batch(4, last='pad')",
        "photos.select('image', 'label')",
        "tensors(photos).select('image', 'label').batch(2)",
        "tensors(photos).select('label', 'image').batch(3)",
        "photos.batch(2, collate=list)",
        "photos.batch(5).map(lambda batch: [batch['image'], batch['label']])",
        "photos.repeat()",
    ],
)
def test_each_real_sample_is_drawn_once_with_its_label(reference, tmp_path, expression):
    count = 5 if "repeat" in expression else 24
    assert result("preview", reference(expression), "out.png", "--count", count)["captions"] == list("01234")
    greys = decoded((tmp_path / "out.png").read_bytes())[86, 86::166, 0].astype(int)
    assert len(greys) == 3 and (np.diff(greys) >= 50).all()


@pytest.mark.parametrize(
    "expression",
    [
        "scenes",
        "scenes.map(T.ChannelsFirst()).batch(3, pad_value={'boxes': 0, 'labels': -1, 'masks': 0})",
        "scenes.map(lambda s: (s.pop('image'), s)).batch(2, collate=lambda rows: tuple(zip(*rows)))",
    ],
)
def test_boxes_and_masks_are_drawn_where_they_are(reference, tmp_path, expression):
    captions = result("preview", reference(expression), "out.png")["captions"]
    assert captions == ["0 boxes", "1 box", "2 boxes", "0 boxes", "1 box"]
    tile = decoded((tmp_path / "out.png").read_bytes())[
        86:246, 332:652
    ]  # The second image, four times as large.
    changed = (tile != 100).any(axis=2)
    assert changed[40:120, 80:240].all() and changed.sum() == 80 * 160
    assert tile[100, 80].tolist() == [255, 38, 38] and tile[100, 160].tolist() == [170, 72, 72]


def test_a_mask_of_classes_is_drawn_over_its_image(reference, tmp_path):
    pipe = "photos.map(lambda s: {'image': s['image'], 'target': np.full((40, 80), 255, 'u1')}).take(1)"
    assert result("preview", reference(pipe), "out.png")["count"] == 1
    assert decoded((tmp_path / "out.png").read_bytes())[160, 160].tolist() == [115] * 3


def test_the_noise_of_erasing_does_not_make_the_pictures_pale(reference, tmp_path):
    halves = "hr.Pipeline([np.uint8([[0] * 80 + [255] * 80] * 160)] * 24)"
    pipe = reference(f"{halves}.map(T.Normalize(115, 58), T.RandomErasing(0.25, value='random'))")
    result("preview", pipe, "out.png")
    tiles = decoded((tmp_path / "out.png").read_bytes())[86::186, :, 0]
    assert np.median(tiles[:, 46::166]) == 0 and np.median(tiles[:, 126::166]) == 255


def test_views_stand_side_by_side(reference):
    pipe = reference("photos.map(lambda s: {'a': s['image'], 'b': s['image'][:20], 'label': 7}).batch(2)")
    assert result("preview", pipe, "out.png", "--count", 2)["captions"] == ["a 80x40: 7", "b 80x20: 7"] * 2
    assert result("preview", pipe, "out.png", "--image", "b", "--label", "")["captions"] == [""] * 5


def test_soft_labels_show_their_shares(reference):
    pipe = reference("photos.map(lambda s: s | {'label': np.float32([0, 0.25, 0, 0.75])}).take(1)")
    assert result("preview", pipe, "out.png")["captions"] == ["3 (75%), 1 (25%)"]


@pytest.mark.parametrize(
    ("expression", "options", "said"),
    [
        ("photos.select(x='label').repeat()", [], "no image or clip was recognised in the fields x"),
        ("photos", ["--image", "photo"], "no field 'photo'"),
        ("photos", ["--augment"], "not for a pipeline"),
        ("photos.take(0)", [], "no records"),
        ("photos.map(lambda s: 1 / 0)", [], "division by zero"),
        ("3", [], "not a Pipeline"),
    ],
)
def test_nothing_is_written_when_nothing_can_be_drawn(reference, tmp_path, expression, options, said):
    pipe = reference(expression)
    (tmp_path / "previewed.py").write_text(f"{PRELUDE}pipe = {expression}")
    assert said in refusal("preview", pipe, "out.png", *options)
    assert not (tmp_path / "out.png").exists()
