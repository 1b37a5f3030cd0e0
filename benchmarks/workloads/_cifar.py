"""The classic CIFAR-10 recipe: its constants, its files and its check."""

import itertools

import numpy as np

from workloads import _fashion

FILES = 6
SIDE, CROP = 32, 24
OFFSETS = SIDE - CROP + 1
RECORD = 1 + 3 * SIDE * SIDE
BATCH = 128
BRIGHTNESS = 63
CONTRAST = (0.2, 1.8)
LEAST_DEVIATION = (3 * CROP * CROP) ** -0.5


def _planes():
    margin = (SIDE - _fashion.SIDE) // 2
    return np.pad(_fashion.records()[0], [(0, 0), (margin, margin), (margin, margin)])


def write(folder, scale):
    labels = _fashion.records()[1]
    records = np.column_stack([labels, *[_planes().reshape(len(labels), -1)] * 3])
    for number, part in enumerate(np.split(records, FILES), 1):
        np.tile(part, (scale, 1)).tofile(folder / f"data_batch_{number}.bin")


def files(root):
    return sorted(map(str, root.iterdir()))


def check(_, output):
    """Every eighth image is a standardised crop of a record with its label; and the draws vary.

    On grey pictures, standardising undoes any brightness and contrast, so those two leave no trace to check.
    """
    images, labels = output["image"], output["label"].ravel()
    if images.shape[1] == 3:  # The recipe names no layout, so a contender keeps its faster one.
        images = images.transpose(0, 2, 3, 1)
    assert images.dtype == np.float32, f"images are {images.dtype}"
    assert images.shape == (2 * BATCH, CROP, CROP, 3), f"images have the shape {images.shape}"
    planes, draws = _planes(), []
    for image, label in zip(images[::8], labels[::8], strict=True):
        (candidates,) = np.nonzero(_fashion.records()[1] == label)
        index, (top, left, step) = _closest(image[..., 0], planes[candidates])
        crop = planes[candidates[index], top : top + CROP, left : left + CROP, None][:, ::step].repeat(3, 2)
        np.testing.assert_allclose(image, (crop - crop.mean()) / crop.std(), atol=2e-3)
        draws.append((candidates[index], top, left, step))
    ids, tops, lefts, steps = zip(*draws, strict=True)
    assert (np.diff(ids) < 0).sum() > 4 and np.ptp(ids) > 4 * BATCH, "samples are not shuffled"
    assert len(set(tops)) > 4 and len(set(lefts)) > 4 and len(set(steps)) == 2, (
        "crops or flips are not random"
    )


def _closest(crop, planes):
    """The plane, and the (top, left, step) in it, that correlate best with a crop whose mean is 0."""
    places = list(itertools.product(range(OFFSETS), range(OFFSETS), (1, -1)))
    placed, masks = np.zeros((2, len(places), SIDE, SIDE), np.float32)
    for number, (top, left, step) in enumerate(places):
        window = np.s_[number, top : top + CROP, left : left + CROP]
        placed[window], masks[window] = crop[:, ::step], 1
    flat = planes.reshape(len(planes), -1).astype(np.float32)
    placed, masks = placed.reshape(len(places), -1).T, masks[::2].reshape(OFFSETS**2, -1).T
    spread = np.sqrt(np.maximum(flat**2 @ masks - (flat @ masks) ** 2 / CROP**2, 1)).repeat(2, 1)
    index, place = divmod((flat @ placed / spread).argmax(), len(places))
    return index, places[place]
