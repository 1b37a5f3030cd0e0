"""The error policy, applied where samples stop being separate: before a batcher, a custom stage or the consumer."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from headrace.batch import EPOCH, ID, KEY, MASK
from headrace.channels.chunk import Chunk, detached
from headrace.channels.failure import Failure, describe, flatten_traceback, raisable
from headrace.formats.errors import SampleError
from headrace.stages.chain import Chunks, Pass, Stage

_KEPT_ERRORS = 1000
_log = logging.getLogger("headrace")


class Tolerance:
    """The errors that a run has let through."""

    def __init__(self, max_errors: int | None) -> None:
        self.errors: deque[SampleError] = deque(maxlen=_KEPT_ERRORS)
        self._max_errors = max_errors
        self._samples: set[str | int] = set()

    def __call__(self, error: SampleError) -> None:
        if self._max_errors is not None:
            self._samples.add(error.key)
            if len(self._samples) > self._max_errors:
                raise _amended(error, f"That makes more than max_errors={self._max_errors} bad samples.")
        if error.__cause__ is not None:
            flatten_traceback(error.__cause__)
        self.errors.append(error)
        _log.warning("Going on without a bad sample. %s", error)


def _amended(error: SampleError, remark: str) -> SampleError:
    amended = SampleError(f"{str(error).rstrip('.')}. {remark}", error.key, error.stage)
    amended.__cause__ = error.__cause__
    return amended


class Screen(Stage):
    def __init__(self, key_of: Callable[[int], str | int], *, leave_holes: bool, whole_epochs: bool) -> None:
        """With `leave_holes`, skipped samples keep their rows, so that the batcher cuts where it always does."""
        super().__init__()
        self._key_of, self._leave_holes, self._whole_epochs = key_of, leave_holes, whole_epochs

    async def run(self, inbox: Chunks, outbox: Chunks, this: Pass) -> None:
        epochs = _Epochs(this.resumed)
        unfilled: list[Chunk] = []  # Under "replace": bad rows that wait for the next good one.
        last_good: Chunk | None = None
        error = None
        async for chunk in inbox:
            for run in _runs(chunk):
                if run.failed:
                    await this.turn()
                    error = self._judge(run, this, epochs)
                    if this.shared.on_error == "replace":
                        unfilled.append(run)
                    elif self._leave_holes:
                        await outbox.send(run)
                    continue
                epochs.good(int(run.rows[0, EPOCH]), int(run.rows[-1, EPOCH]))
                if this.shared.on_error == "replace":
                    # Copied first: once sent, they can be changed in place.
                    filled = [_filled(hole, run[:1]) for hole in unfilled]
                    unfilled, last_good = [], _filled(run[-1:], run[-1:])
                    for row in filled:
                        await outbox.send(row)
                await outbox.send(run)
        epochs.end(self._whole_epochs)
        for hole in unfilled:
            if last_good is None:
                assert error is not None
                raise _amended(error, "No good sample is left to take its place.")
            await outbox.send(_filled(hole, last_good))

    def _judge(self, row: Chunk, this: Pass, epochs: "_Epochs") -> SampleError:
        failure: Failure = row.data[0]
        if failure.fatal:
            raise raisable(failure.error)
        key = self._key_of(int(row.rows[0, ID]))
        where = key if isinstance(key, str) else f"sample {key}"
        error = SampleError(f"{where}: {failure.stage} failed: {describe(failure.error)}", key, failure.stage)
        error.__cause__ = failure.error
        if this.shared.on_error == "raise":
            raise _amended(error, "Pass on_error='skip' to go on without it.")
        epochs.bad(int(row.rows[0, EPOCH]), error)
        this.shared.tolerate(error)
        return error


def _runs(chunk: Chunk) -> list[Chunk]:
    """The chunk as runs of good rows, and single bad ones."""
    if not chunk.failed:
        return [chunk]
    runs, start = [], 0
    for row in (row for row, item in enumerate(chunk.data) if type(item) is Failure):
        runs += [replace(chunk[start:row], failed=False), chunk[row : row + 1]]
        start = row + 1
    return [run for run in [*runs, replace(chunk[start:], failed=False)] if len(run)]


def _filled(hole: Chunk, neighbour: Chunk) -> Chunk:
    rows = hole.rows.copy()
    rows[:, KEY], rows[:, MASK] = neighbour.rows[:, KEY], 0
    return replace(hole, rows=rows).holding([detached(neighbour.items()[0])])


class _Epochs:
    """Raises when an epoch has had bad samples and no good one."""

    def __init__(self, resumed: bool) -> None:
        self._excused = resumed  # The first epoch's good samples may have come before the resume.
        self._last_good = -1
        self._suspect: tuple[int, SampleError] | None = None

    def good(self, first: int, last: int) -> None:
        self._reach(first)
        self._last_good, self._suspect = max(self._last_good, last), None

    def bad(self, epoch: int, error: SampleError) -> None:
        self._reach(epoch)
        if epoch > self._last_good and self._suspect is None:
            self._suspect = epoch, error

    def end(self, whole_epochs: bool) -> None:
        if self._suspect is not None and (whole_epochs or self._last_good < 0):
            self._reach(self._suspect[0] + 1)

    def _reach(self, epoch: int) -> None:
        if self._excused:
            self._excused, self._last_good = False, epoch
        if self._suspect is not None and epoch > self._suspect[0]:
            raise _amended(self._suspect[1], f"Every sample of epoch {self._suspect[0]} is bad.")
