"""A run of a layer's pipeline, whose next batch can be waited for without being taken."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headrace import Error, Pipeline, Run, SampleError
from headrace.formats.errors import unadvised

Tops = tuple[Any, ...]


class Feed:
    """The run has a private loop, unless `apeek` starts it. `state` counts only what was taken."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._run: Run | None = None
        self._on_callers_loop = self.closed = False
        self.state: Mapping[str, Any] | None = None
        self.next: Tops | None = None

    def start(self) -> Run:
        self._check_open()
        if self._run is None:
            self._run = self._pipeline.open(state=self.state).__enter__()
            self.state = self._run.state_dict()
        return self._run

    def peek(self) -> Tops:
        if self.next is not None:
            return self.next
        if self._on_callers_loop and not self.closed:
            raise Error("its pipeline runs on your event loop, so use `await net.aforward()`.")
        with _unadvised():
            return self._keep(next(self.start(), None))

    async def apeek(self) -> None:
        """`peek` for a run on the caller's loop. It leaves any other alone."""
        self._check_open()
        if self._run is None:
            self._run, self._on_callers_loop = self._pipeline.open(state=self.state), True
        if self._on_callers_loop and self.next is None:
            with _unadvised():
                self._keep(await anext(self._run, None))

    def take(self) -> Tops:
        tops, self.next = self.peek(), None
        self.state = self.start().state_dict()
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
        self.closed, self.next = True, None
        if self._run is not None:
            self._run.close()

    async def aclose(self) -> None:
        self.closed, self.next = True, None
        if self._run is not None:
            await self._run.aclose()

    def _keep(self, batch: Any) -> Tops:
        self._check_open()
        if batch is None:
            raise Error("its pipeline has no more batches.")
        self.next = tops = tuple(batch.values() if isinstance(batch, dict) else batch)
        return tops

    def _check_open(self) -> None:
        if self.closed:
            raise Error("it is closed.")


@contextmanager
def _unadvised() -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        error.args = (unadvised(error),)
        raise
