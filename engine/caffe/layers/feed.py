"""The running pipeline behind a prefetching layer."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from headrace import Error, Pipeline, Run, SampleError
from headrace.caffe.blob import Blob
from headrace.caffe.errors import error_prefix
from headrace.caffe.layer import Blobs
from headrace.formats.errors import unadvised

Tops = tuple[Any, ...]


class Feed:
    """A run of a layer's pipeline. `peek` waits for the next batch, and `take` consumes it.

    The run has its own event loop, unless `apeek` starts it on the caller's. `state` is the position after
    the last batch that was taken.
    """

    deferred = False
    """Whether the run waits to start until `peek` or `apeek` is called, which decides its event loop."""
    peek_on_enter = False
    """Whether entering the Net waits for the first batch, in order to shape the tops."""

    def __init__(self, title: str, pipeline: Pipeline, *, restorable: bool = True) -> None:
        """Each batch of `pipeline` has an array for each top. Error messages start with `title`."""
        self._title, self._pipeline, self.restorable = title, pipeline, restorable
        self._run: Run | None = None
        self._on_callers_loop = self._closed = False
        self.state: Mapping[str, Any] | None = None
        self.next: Tops | None = None

    def start(self) -> None:
        self._started_run()

    def peek(self) -> Tops:
        if self.next is not None:
            return self.next
        with error_prefix(self._title):
            if self._on_callers_loop and not self._closed:
                raise Error("its pipeline runs on your event loop, so use `await net.aforward()`.")
            return self._hold(self._fetch())

    async def apeek(self) -> None:
        """Like `peek`, for a run on the caller's event loop. It does not wait for a run that has its own."""
        with error_prefix(self._title), _without_on_error_advice():
            self._check_open()
            if self._run is None:
                self._run, self._on_callers_loop = self._pipeline.open(state=self.state), True
            if self._on_callers_loop and self.next is None:
                self._hold(await anext(self._run, None))

    def take(self) -> Tops:
        tops, self.next = self.peek(), None
        self.state = self._started_run().state_dict()
        return tops

    def seek(self, state: Mapping[str, Any] | None) -> None:
        """Restart from `state`. If a run on its own loop refuses the state, the old run continues."""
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

    def _started_run(self) -> Run:
        self._check_open()
        if self._run is None:
            self._run = self._pipeline.open(state=self.state).__enter__()
            self.state = self._run.state_dict()
        return self._run

    def _fetch(self) -> Any:
        with _without_on_error_advice():
            return next(self._started_run(), None)

    def _hold(self, batch: Any) -> Tops:
        self._check_open()
        if batch is None:
            raise Error("its pipeline has no more batches.")
        self.next = tops = tuple(batch.values() if isinstance(batch, dict) else batch)
        return tops

    def _check_open(self) -> None:
        if self._closed:
            raise Error("it is closed.")


@contextmanager
def _without_on_error_advice() -> Iterator[None]:
    """Remove the advice to pass `on_error` from a SampleError, since a layer has no such option."""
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
    """The feed of a user's layer. It calls `load_batch` at most `prefetch` batches ahead of those taken."""

    def __init__(self, title: str, layer: Any, top: Blobs) -> None:
        batch = BatchBlobs(Blob(dtype=top[0].dtype), Blob(dtype=top[-1].dtype))
        for blob, like in zip(batch, top, strict=False):
            blob.reshape_like(like)
        self._free_slots, self._stopped = threading.Semaphore(layer.prefetch), threading.Event()
        stream = _load(weakref.ref(layer), self._free_slots, self._stopped, batch, len(top))
        # The user's layer does its own sharding. `shard(0, 1)` silences the warning that a shard is missing.
        pipeline = Pipeline(stream).shard(0, 1).prefetch(layer.prefetch).to_device(layer.device)
        super().__init__(title, pipeline, restorable=False)

    def start(self) -> None:
        super().start()
        # Finalizers run newest first at exit, so this one wakes `_load` before the run's waits for it.
        weakref.finalize(self, self._free_slots.release)

    def take(self) -> Tops:
        tops = super().take()
        self._free_slots.release()
        return tops

    def _stop(self) -> None:
        super()._stop()
        self._stopped.set()
        self._free_slots.release()


def _load(
    layer: weakref.ref[Any],
    free_slots: threading.Semaphore,
    stopped: threading.Event,
    batch: BatchBlobs,
    tops: int,
) -> Iterator[Tops]:
    """Yield a batch for each free slot. The Blobs can be reused because the engine copies each item.

    The layer is held weakly between batches, so that dropping it ends the run.
    """
    while free_slots.acquire() and not stopped.is_set() and (loader := layer()) is not None:
        loader.load_batch(batch)
        del loader
        yield tuple(blob.cpu_data() for blob in batch[:tops])
