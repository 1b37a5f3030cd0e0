"""The two ways to drive a run: as a task on the caller's loop, or on a private loop's thread."""

import asyncio
import os
import queue
import threading
from collections.abc import Callable

import anyio

from headrace.channels.chunk import Chunk
from headrace.channels.failure import raisable
from headrace.runtime import Runtime
from headrace.stages.chain import Chunks
from headrace.workers.waiting import call_soon, in_thread

_MOST_TURNS = 64
_QUIET_TURNS = 3
_STOP_SECONDS = 1.0


class OnCallersLoop:
    """The stages have a task of their own, so any task may read or close, and no error cancels the caller."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._loop, self._pid = runtime, asyncio.get_running_loop(), os.getpid()
        self._scope = anyio.CancelScope()
        self._output: Chunks | None = None
        self._prepared = asyncio.Event()
        self._error: Exception | None = None
        self._task = self._loop.create_task(self._run(), name="headrace run")

    async def _run(self) -> None:
        try:
            with self._scope:
                await in_thread(lambda: self._runtime.prepare(inline=lambda work: work()))
                self._output = self._runtime.connect()
                self._prepared.set()
                await self._runtime.run(self._output)
        except Exception as error:
            self._error = error
        finally:
            self._prepared.set()

    async def started(self) -> None:
        await self._prepared.wait()
        if self._error is not None:
            raise self._error

    async def fetch(self) -> Chunk | None:
        """The next chunk, or None at the end. If this is cancelled, the chunk is still there."""
        await self.started()
        if self._output is None:
            return None
        chunk = await anext(self._output, None)
        self._output.release()
        return chunk

    async def settle(self) -> None:
        """Give the stages turns until they rest. The consumer may now block the loop: the executors have work."""
        budget, quiet = self._runtime.budget, 0
        for _ in range(_MOST_TURNS):
            moves = budget.moves
            await asyncio.sleep(0)
            quiet = quiet + 1 if budget.moves == moves else 0
            if quiet == _QUIET_TURNS:
                return

    def _stop(self) -> None:
        self._scope.cancel()
        self._task.add_done_callback(lambda _: self._output and self._output.close())

    async def aclose(self) -> None:
        self._stop()
        with anyio.CancelScope(shield=True):
            try:
                await asyncio.wait([self._task], timeout=_STOP_SECONDS)
            finally:
                await in_thread(self._runtime.release)

    def close(self) -> None:
        if os.getpid() == self._pid:
            if self._loop.is_closed() and self._output is not None:
                self._output.close()
            call_soon(self._loop, self._stop)
            self._runtime.release()


class OnPrivateLoop:
    """The loop's thread keeps one chunk waiting in the mail, so that taking it needs nothing of that thread."""

    def __init__(self, runtime: Runtime) -> None:
        import uvloop

        self._runtime, self._pid = runtime, os.getpid()
        self._mail: queue.SimpleQueue[Chunk | Exception | Callable[[], None] | None] = queue.SimpleQueue()
        runtime.prepare(inline=self._mail.put)
        self._loop = uvloop.new_event_loop()
        self._taken, self._stopping = asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="headrace loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._run())
        except BaseException as error:
            self._mail.put(raisable(error))

    async def _run(self) -> None:
        output = self._runtime.connect()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._runtime.run, output)
                tasks.start_soon(self._post, output)
                await self._stopping.wait()
                tasks.cancel_scope.cancel()
        finally:
            output.close()

    async def _post(self, output: Chunks) -> None:
        try:
            async for chunk in output:
                self._taken.clear()
                self._mail.put(chunk)
                del chunk
                await self._taken.wait()
            self._mail.put(None)
        except Exception as error:
            self._mail.put(error)

    def fetch(self) -> Chunk | None:
        """The next chunk, or None at the end. Meanwhile, this thread does any inline work."""
        while callable(letter := self._mail.get()):
            letter()
        if isinstance(letter, Exception):
            raise letter
        call_soon(self._loop, self._taken.set)
        return letter

    def close(self) -> None:
        if os.getpid() == self._pid:
            call_soon(self._loop, self._stopping.set)
            if self._thread is not threading.current_thread():
                self._thread.join(_STOP_SECONDS)
            self._runtime.release()
            mail, self._mail = self._mail, queue.SimpleQueue()
            while not mail.empty():
                mail.get()
            for box in (mail, self._mail):  # For a thread that is waiting, and for any that comes later.
                box.put(None)
