"""`headrace demo`: train a small classifier from a folder of images."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import headrace as hr
from headrace import formats
from headrace import transforms as T
from headrace.cli import options
from headrace.cli.reading import distinct_bad
from headrace.cli.text import say, show_stats, some
from headrace.cli.toy import Classifier, draw_folder, draw_jpeg

_SIDE, _BATCH, _STEPS = 48, 32, 400
_MOST_HELD_OUT = 1000
_TRAINING_SECONDS, _TESTING_SECONDS = 10, 5
_SHOWN = 5  # Bad files.

_NORMALISE = (T.Normalize(0.45, 0.25, scale=1 / 255), T.ChannelsFirst())
_TRAINING = (T.DecodeImage(), T.RandomResizedCrop(_SIDE, scale=(0.25, 1)), T.RandomFlip(), *_NORMALISE)
_TESTING = (T.DecodeImage(), T.Resize(_SIDE + 8), T.CenterCrop(_SIDE), *_NORMALISE)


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
        draw_folder(Path(drawn))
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
        run = asyncio.run(_train_and_test(training.take(_STEPS), testing, Classifier(len(classes))))
    if bad:
        say(f"Bad files skipped: {len(bad):,}")
        for error in list(bad)[:_SHOWN]:
            say(f"  {error}")
    show_stats(run.stats().as_dict())


def _compile() -> None:
    """Run one image through, so that the time limits and the speed leave compilation out."""
    sample = draw_jpeg("rows", np.random.default_rng(0))
    list(hr.Pipeline([sample]).map(*_TRAINING))


async def _train_and_test(training: hr.Pipeline, testing: hr.Pipeline, model: Classifier) -> hr.Run:
    """Gives the run that it trained on."""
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

    with suppress(hr.SampleError):  # Every held-out file is bad, which takes only one in a small folder.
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
