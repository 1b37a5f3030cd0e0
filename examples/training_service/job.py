"""A job: a model, the pipeline that feeds it, and its checkpoint."""

import asyncio
import contextlib
import logging
import os
import time
from typing import Literal

import anyio
import model
import numpy as np
from pydantic import BaseModel

import headrace as hr
from headrace import formats

QUEUED_UPLOADS = 64
CHECKPOINT_SECONDS = 10
KEPT_ERRORS = 1000


class Record(BaseModel):
    """All that is saved of a job, besides its weights."""

    folder: str | None = None  # None for a job that takes uploads.
    max_steps: int | None = None
    status: Literal["running", "stopped", "suspended", "done", "failed"] = "stopped"
    error: str | None = None
    steps: int = 0
    samples: int = 0
    loss: float | None = None
    bad: dict[str, str] = {}  # Why, by upload id or file.
    position: dict | None = None  # The pipeline's state.
    starts: int = 0  # An upload's id is "start-index", so none is used twice, even after a crash.
    next_index: int = 0  # Of the first upload that the weights have yet to see.
    lost_from: list[str] = []  # For each crash, the first id of its start that must be sent again.


class Job:
    """It trains on an image folder or on uploads, in a task of its own."""

    def __init__(self, record, weights, checkpoint, data, pool):
        self.record, self.weights = record, weights
        self._checkpoint, self._data, self._pool = checkpoint, data, pool
        self._switching = asyncio.Lock()
        self._task = self._run = self._uploads = self._stop_as = None

    @classmethod
    def load(cls, checkpoint, data, pool):
        with np.load(checkpoint) as saved:
            record, weights = Record.model_validate_json(saved["record"].item()), saved["weights"]
        job = cls(record, weights, checkpoint, data, pool)
        if record.status == "running":  # The last process was killed.
            job._note_loss()
            record.status = "suspended"
        return job

    async def start(self):
        """Go on from where the record stands, unless it is running already."""
        async with self._switching:
            if self._task and not self._task.done():
                return
            record = self.record
            record.status, record.error, record.next_index = "running", None, 0
            record.starts += 1
            await self._save()
            self._stop_as, self._accepted = None, 0
            if record.folder:
                training = self._train_on_folder()
            else:
                self._uploads, receive = anyio.create_memory_object_stream(QUEUED_UPLOADS)
                training = self._train_on_uploads(receive)
            self._task = asyncio.create_task(self._see_through(training))

    async def stop(self, status="stopped"):
        """Return once the checkpoint is written."""
        async with self._switching:
            self._stop_as = status
            if self._uploads:
                self._uploads.close()  # The run ends after the uploads that were accepted.
            if self._task:
                await asyncio.shield(self._task)

    def accept(self, image, label):
        """Queue an upload and return its id, or raise WouldBlock or ClosedResourceError."""
        if self._uploads is None:
            raise anyio.ClosedResourceError
        self._uploads.send_nowait({"image": image, "label": label})
        self._accepted += 1
        return self._id_of(self._accepted - 1)

    def report(self):
        self._note_errors()
        return self.record.model_dump(exclude={"position", "starts", "next_index"})

    def stats(self):
        return self._run and self._run.stats().as_dict()

    async def _train_on_folder(self):
        source = formats.ImageFolder(self._data / self.record.folder)
        pipe = hr.Pipeline(source).shuffle().map(*model.TRANSFORMS).batch(64).repeat()
        if self.record.max_steps:
            pipe = pipe.take(self.record.max_steps)
        async with pipe.open(workers=self._pool, state=self.record.position, on_error="skip") as self._run:
            async for batch in self._run:
                await self._step(batch)
                if self._stop_as:
                    break

    async def _train_on_uploads(self, receive):
        # In processes, so that a file which crashes a decoder costs a worker and not the service.
        pipe = hr.Pipeline(receive, seed=self.record.starts).map(*model.TRANSFORMS, on="process")
        run = pipe.batch(64, max_wait=0.2).open(
            workers=self._pool, on_error="skip", max_errors=None, memory_limit=128 * 2**20
        )
        # A run that had only bad samples raises one of them at its end. They are all in `run.errors`.
        with self._uploads, receive, contextlib.suppress(hr.SampleError):
            async with run as self._run:
                async for batch in run:
                    await self._step(batch)

    async def _step(self, batch):
        record, images, labels = self.record, batch["image"], batch["label"]
        self.weights, record.loss = await asyncio.to_thread(model.step, self.weights, images, labels)
        record.steps += 1
        record.samples += len(labels)
        record.position, record.next_index = self._run.state_dict(), int(batch.ids[-1]) + 1
        if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            await self._save()

    async def _see_through(self, training):
        try:
            await training
            self.record.status = self._stop_as or "done"
        except Exception as error:
            logging.exception("The job %s failed", self._checkpoint.stem)
            self.record.status, self.record.error = "failed", text(error)
            self._note_loss()
        self._note_errors()
        self._run = None
        await self._save()

    def _id_of(self, index):
        return f"{self.record.starts}-{index}"

    def _note_errors(self):
        bad = self.record.bad
        for error in self._run.errors if self._run else ():
            bad[text(error.key) if self.record.folder else self._id_of(error.key)] = text(error.__cause__)
        self.record.bad = dict(list(bad.items())[-KEPT_ERRORS:])

    def _note_loss(self):
        if not self.record.folder:
            self.record.lost_from.append(self._id_of(self.record.next_index))

    async def _save(self):
        self._note_errors()
        record = self.record.model_dump_json()
        await asyncio.to_thread(write, self._checkpoint, record=record, weights=self.weights)
        self._saved_at = time.monotonic()


def text(value):
    """Fit for JSON, even if it holds a file name that is not UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()


def write(path, **arrays):
    """By rename, so that a crash leaves the last checkpoint whole."""
    with open(partial := path.with_suffix(".partial"), "wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
