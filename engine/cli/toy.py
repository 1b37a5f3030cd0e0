"""The demo's data and model: pictures of patterns, and a classifier small enough for NumPy."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_PATTERNS = {
    "checks": lambda y, x: np.sin(y) * np.sin(x),
    "columns": lambda y, x: np.sin(x),
    "diagonals": lambda y, x: np.sin((x + y) / 2**0.5),
    "rows": lambda y, x: np.sin(y),
}
_PICTURES_PER_PATTERN = 150
_LEARNING_RATE = 0.2


def draw_jpeg(pattern: str, rng: np.random.Generator) -> bytes:
    """A pattern in two random colours, at a random size, spacing and offset, with noise."""
    from PIL import Image

    height, width = rng.integers(96, 160, 2)
    y, x = np.ogrid[:height, :width]
    frequency, (down, across) = rng.uniform(0.25, 0.5), rng.uniform(0, 2 * np.pi, 2)
    lit = _PATTERNS[pattern](y * frequency + down, x * frequency + across) > 0
    colours = np.where(lit[..., None], rng.integers(140, 230, 3), rng.integers(0, 90, 3))
    pixels = colours + rng.integers(0, 26, (height, width, 1))
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()


def draw_folder(root: Path) -> None:
    """Fill `root` with a folder of JPEGs for each pattern."""
    rng = np.random.default_rng(0)
    for pattern in _PATTERNS:
        (root / pattern).mkdir()
        for index in range(_PICTURES_PER_PATTERN):
            (root / pattern / f"{index}.jpg").write_bytes(draw_jpeg(pattern, rng))


class Classifier:
    """Softmax regression on an image's colour, and on how its edges divide among four directions."""

    def __init__(self, classes: int) -> None:
        self._weights = np.zeros((_features(np.zeros((1, 3, 8, 8))).shape[1], classes))

    def predict(self, images: Array) -> Array:
        """The likeliest class of each image."""
        return np.asarray((_features(images) @ self._weights).argmax(axis=1))

    def learn(self, images: Array, labels: Array) -> float:
        """Take one step of gradient descent, and return the loss before it."""
        features, right = _features(images), (np.arange(len(labels)), labels)
        logits = features @ self._weights
        logits -= logits.max(axis=1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        errors = np.exp(logits)
        errors[right] -= 1
        self._weights -= _LEARNING_RATE / len(labels) * features.T @ errors
        return float(-logits[right].mean())


def _features(images: Array) -> Array:
    """A row of numbers for each image of a batch that is indexed image, channel, height, width."""
    grey = images.mean(axis=1)
    features = [np.ones((len(images), 1)), images.mean(axis=(2, 3))]
    for step in (1, 3):
        a, b = grey[:, :-step, :-step], grey[:, :-step, step:]
        c, d = grey[:, step:, :-step], grey[:, step:, step:]
        edges = np.stack([abs(edge).mean(axis=(1, 2)) for edge in (a - b, a - c, a - d, b - c)], axis=1)
        shares = edges / (edges.mean(axis=1, keepdims=True) + 1e-3) - 1
        # A flip swaps the two diagonals, so only their sum and their gap say anything.
        features += [shares[:, :2], shares[:, 2:].sum(axis=1, keepdims=True), abs(np.diff(shares[:, 2:]))]
    return np.concatenate(features, axis=1)
