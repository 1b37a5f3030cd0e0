"""Feeds."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from headrace import Error, Pipeline, Run, SampleError
from headrace.caffe.blob import Blob
from headrace.caffe.errors import naming
from headrace.caffe.layer import Blobs
from headrace.formats.errors import unadvised

Tops = tuple[Any, ...]


class Feed:
    """The run has a private loop, unless `apeek` starts it. `state` counts only what was taken."""

    deferred = False
    """It starts only when a batch is asked for, since that decides which loop it runs on."""
    shapes_are_due = False
    """Entering the Net should wait for the first batch, to shape the tops."""

    def __init__(self, title: str, pipeline: Pipeline, *, restorable: bool = True) -> None:
        """`pipeline` has an array for each top in each batch. Errors start with `title`."""
        self._title, self._pipeline, self.restorable = title, pipeline, restorable
        self._run: Run | None = None
        self._on_callers_loop = self._closed = False
        self.state: Mapping[str, Any] | None = None
        self.next: Tops | None = None

    def start(self) -> None:
        self._running()

    def peek(self) -> Tops:
        if self.next is not None:
            return self.next
        with naming(self._title):
            if self._on_callers_loop and not self._closed:
                raise Error("its pipeline runs on your event loop, so use `await net.aforward()`.")
            return self._keep(self._fetch())

    async def apeek(self) -> None:
        """`peek` for a run on the caller's loop. It leaves any other alone."""
        with naming(self._title), _unadvised():
            self._check_open()
            if self._run is None:
                self._run, self._on_callers_loop = self._pipeline.open(state=self.state), True
            if self._on_callers_loop and self.next is None:
                self._keep(await anext(self._run, None))

    def take(self) -> Tops:
        tops, self.next = self.peek(), None
        self.state = self._running().state_dict()
        return tops

    def seek(self, state: Mapping[str, Any] | None) -> None:
        """If a run on a private loop finds that `state` does not fit, nothing changes."""
        self._check_open()
        old, new = self._run, self._pipeline.open(state=state)
        self._run = None if old is None or self._on_callers_loop else new.__enter__()
        self.state, self.next, self._on_callers_loop = state, None, False
        if old is not None:
            old.close()

    def close(self) -> None:
        self._stop()
        if self._run is not None:
            self._run.close()

    async def aclose(self) -> None:
        self._stop()
        if self._run is not None:
            await self._run.aclose()

    def _stop(self) -> None:
        self._closed, self.next = True, None

    def _running(self) -> Run:
        self._check_open()
        if self._run is None:
            self._run = self._pipeline.open(state=self.state).__enter__()
            self.state = self._run.state_dict()
        return self._run

    def _fetch(self) -> Any:
        with _unadvised():
            return next(self._running(), None)

    def _keep(self, batch: Any) -> Tops:
        self._check_open()
        if batch is None:
            raise Error("its pipeline has no more batches.")
        self.next = tops = tuple(batch.values() if isinstance(batch, dict) else batch)
        return tops

    def _check_open(self) -> None:
        if self._closed:
            raise Error("it is closed.")


@contextmanager
def _unadvised() -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        error.args = (unadvised(error),)
        raise


class BatchBlobs(NamedTuple):
    """What `load_batch` fills."""

    data: Blob
    label: Blob


class LoadingFeed(Feed):
    """The layer is never more than its `prefetch` batches ahead of those taken."""

    def __init__(self, title: str, layer: Any, top: Blobs) -> None:
        batch = BatchBlobs(Blob(dtype=top[0].dtype), Blob(dtype=top[-1].dtype))
        for ours, theirs in zip(batch, top, strict=False):
            ours.reshape_like(theirs)
        self._room, self._stopped = threading.Semaphore(layer.prefetch), threading.Event()
        stream = _load(weakref.ref(layer), self._room, self._stopped, batch, len(top))
        # All that `load_batch` gives is this rank's. Saying so keeps the run from warning of other ranks.
        pipeline = Pipeline(stream).shard(0, 1).prefetch(layer.prefetch).to_device(layer.device)
        super().__init__(title, pipeline, restorable=False)

    def start(self) -> None:
        super().start()
        # Made after the run's own, so that at exit it comes first, and the run need not wait for the loader.
        weakref.finalize(self, self._room.release)

    def take(self) -> Tops:
        tops = super().take()
        self._room.release()
        return tops

    def _stop(self) -> None:
        super()._stop()
        self._stopped.set()
        self._room.release()


def _load(
    layer: weakref.ref[Any], room: threading.Semaphore, stopped: threading.Event, batch: BatchBlobs, tops: int
) -> Iterator[Tops]:
    """The engine copies each item. Were the layer held between them, dropping it could not end the run."""
    while room.acquire() and not stopped.is_set() and (loader := layer()) is not None:
        loader.load_batch(batch)
        del loader
        yield tuple(blob.cpu_data() for blob in batch[:tops])
