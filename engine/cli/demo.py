"""`headrace demo`: train a small classifier from a folder of images, which it can draw itself."""

import asyncio
import io
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.dataset import distinct_bad
from headrace.cli.output import say, show_stats
from headrace.formats.description import some

Array = NDArray[Any]

_SIDE, _BATCH, _STEPS = 48, 32, 400
_MOST_HELD_OUT = 1000
_TRAINING_SECONDS, _TESTING_SECONDS = 10, 5
_BAD_FILES_SHOWN = 5
_NORMALISE = (T.Normalize(0.45, 0.25, scale=1 / 255), T.ChannelsFirst())
_TRAINING = (T.DecodeImage(), T.RandomResizedCrop(_SIDE, scale=(0.25, 1)), T.RandomFlip(), *_NORMALISE)
_TESTING = (T.DecodeImage(), T.Resize(_SIDE + 8), T.CenterCrop(_SIDE), *_NORMALISE)
_PATTERNS = {
    "checks": lambda y, x: np.sin(y) * np.sin(x),
    "columns": lambda y, x: np.sin(x),
    "diagonals": lambda y, x: np.sin((x + y) / 2**0.5),
    "rows": lambda y, x: np.sin(y),
}
_PICTURES_PER_PATTERN = 150
_LEARNING_RATE = 0.2


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(
            parser=options.local, help="Images as FOLDER/<class>/<image>. By default, some are drawn."
        ),
    ] = None,
) -> None:
    """Stream images through the whole pipeline, and train a small classifier."""
    if folder is not None:
        _demonstrate(folder)
        return
    with tempfile.TemporaryDirectory(prefix="headrace-demo-") as drawn:
        say("Drawing JPEGs in a temporary folder...")
        _draw_folder(Path(drawn))
        _demonstrate(Path(drawn))


def _demonstrate(folder: Path) -> None:
    source = formats.ImageFolder(folder)
    with Console().status("Listing the folder..."):
        count, classes = len(source), source.classes
    if count < 2:
        raise hr.Error(f"{folder}: the demo needs at least two images, to hold one out")
    say(f"{count:,} images in {len(classes):,} classes: {some(classes)}")

    say("Compiling the image kernels (several seconds, the first time only)...")
    _compile()

    order = np.random.default_rng(0).permutation(count)
    held_out, rest = np.split(order, [min(max(count // 5, 1), _MOST_HELD_OUT)])
    images = hr.Pipeline(source, seed=0)
    training = images.sample(rest).shuffle().map(*_TRAINING).batch(_BATCH).repeat().to_device("cpu")
    testing = images.sample(held_out).map(*_TESTING).batch(_BATCH)
    with distinct_bad() as bad:
        run = asyncio.run(_train_and_test(training.take(_STEPS), testing, _Classifier(len(classes))))
    if bad:
        say(f"Bad files skipped: {len(bad):,}")
        for error in list(bad)[:_BAD_FILES_SHOWN]:
            say(f"  {error}")
    show_stats(run.stats().as_dict())


def _compile() -> None:
    """Run one image through, so that the time limits and the speed leave compilation out."""
    sample = _draw_jpeg("rows", np.random.default_rng(0))
    list(hr.Pipeline([sample]).map(*_TRAINING))


async def _train_and_test(training: hr.Pipeline, testing: hr.Pipeline, model: "_Classifier") -> hr.Run:
    """Print the accuracy and the speed, and return the training run."""
    seen: list[int] = []
    hits: list[bool] = []
    columns = TextColumn("Training"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")

    with Progress(*columns, console=Console()) as progress:
        task = progress.add_task("", total=_STEPS)

        def learn(batch: hr.Batch) -> None:
            loss = model.learn(batch["image"], batch["label"])
            seen.append(len(batch["label"]))
            progress.update(task, advance=1, description=f"batches, loss {loss:.3f}")

        started = time.perf_counter()
        run = await _consume(training, learn, _TRAINING_SECONDS)
        seconds = time.perf_counter() - started

    def test(batch: hr.Batch) -> None:
        hits.extend(model.predict(batch["image"]) == batch["label"])

    with suppress(hr.SampleError):  # Raised if every held-out file is bad. A small folder holds out one.
        await _consume(testing, test, _TESTING_SECONDS)

    if hits:
        say(f"Accuracy: {np.mean(hits):.1%} on {len(hits):,} held-out images")
    else:
        say("Accuracy: unknown, as no held-out image could be read in time")
    say(f"Speed: {sum(seen) / seconds:,.0f} images a second, training included ({sum(seen):,} images)")
    return run


async def _consume(pipe: hr.Pipeline, step: Callable[[hr.Batch], None], seconds: float) -> hr.Run:
    """Give `step` each batch that comes within `seconds`."""
    async with pipe.open(on_error="skip", max_errors=None) as run:
        try:
            async with asyncio.timeout(seconds):
                async for batch in run:
                    step(batch)
        except TimeoutError:
            say(f"Stopped after {seconds} s, to keep the demo short.")
    return run


def _draw_jpeg(pattern: str, rng: np.random.Generator) -> bytes:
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


def _draw_folder(root: Path) -> None:
    """Fill `root` with a folder of JPEGs for each pattern."""
    rng = np.random.default_rng(0)
    for pattern in _PATTERNS:
        (root / pattern).mkdir()
        for index in range(_PICTURES_PER_PATTERN):
            (root / pattern / f"{index}.jpg").write_bytes(_draw_jpeg(pattern, rng))


class _Classifier:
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
