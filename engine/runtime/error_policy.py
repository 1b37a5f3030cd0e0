"""The error policy. It applies where samples are handed on: to a batcher, a custom stage or the consumer."""

import logging
import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from headrace.batch import EPOCH, ID, KEY, MASK
from headrace.formats.errors import SKIP_ADVICE, SampleError
from headrace.runtime.budget import Budget
from headrace.runtime.chunk import ORIGINS, Chunk, detached
from headrace.runtime.failure import Failure, describe, flatten_traceback, raisable
from headrace.runtime.graph import Chunks, Context, Stage, helpers, run_chain
from headrace.runtime.ledger import Ledger, receipts_of
from headrace.runtime.stats import Meter

_KEPT_ERRORS = 1000
_MOST_IN_A_ROW = 1000  # When epochs arrive incomplete, fail only after this many consecutive bad samples.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f]")
_log = logging.getLogger("headrace")


class ErrorLog:
    """The errors that a run has let through."""

    def __init__(self, max_errors: int | None) -> None:
        self.errors: deque[SampleError] = deque(maxlen=_KEPT_ERRORS)
        self.total = 0
        self._max_errors = max_errors
        self._samples: set[Hashable] = set()

    def __call__(self, error: SampleError, sample: Hashable) -> None:
        if self._max_errors is not None:
            self._samples.add(sample)
            if len(self._samples) > self._max_errors:
                raise amended(error, f"That makes more than max_errors={self._max_errors} bad samples.")
        if error.__cause__ is not None:
            flatten_traceback(error.__cause__)
        self.errors.append(error)
        self.total += 1
        # A file's name must not forge a line of the log, or act on the terminal that shows it.
        text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], str(error))
        _log.warning("Going on without a bad sample. %s", text, extra={"sample_error": error})


def amended(error: SampleError, remark: str) -> SampleError:
    amended = SampleError(f"{str(error).rstrip('.')}. {remark}", error.key, error.stage)
    amended.__cause__ = error.__cause__
    return amended


class ErrorPolicy(Stage):
    """Raises for a bad row, drops it or replaces it, as `on_error` says.

    A replacement is the next good row or, past the end, the first. A resumed run would lack the previous one.
    """

    summary = "on_error: applies to bad samples here"

    def __init__(
        self,
        before: Sequence[Stage],
        namers: Sequence[Callable[[int], str | int]],
        combination: str,
        *,
        leave_holes: bool,
        whole_epochs: bool,
        step_rows: int,
        has_read_mask: bool,
    ) -> None:
        """With `leave_holes`, skipped samples keep their rows, so the batcher cuts where it always does.

        Unless `step_rows` is 0, so many rows make a step that other ranks also take. If all of them are bad,
        they are replaced even under "skip". With `has_read_mask`, an earlier step has made a row's labels
        by its mask, so a replacement is refused: it would have a real row's labels.
        """
        super().__init__()
        self._step_rows, self._has_read_mask = step_rows, has_read_mask
        self._before, self._namers, self._combination = before, namers, combination
        self._leave_holes, self._whole_epochs = leave_holes, whole_epochs

    async def run(self, inbox: Chunks, outbox: Chunks, context: Context) -> None:
        ledger, on_error = context.shared.ledger, context.shared.on_error
        resumed = context.resumed or (context.shared.progress.resumed and not context.shared.replays)
        epochs = _BadEpochCheck(resumed, self._whole_epochs)
        # The bad rows of a group are replaced if it has no good one.
        group = {"replace": 1, "skip": self._step_rows}.get(on_error, 0)
        seen = last_good = 0
        unfilled: list[tuple[Chunk, SampleError]] = []
        first_good: Chunk | None = None
        async for chunk in inbox:
            for run in _runs(chunk):
                if run.failed:
                    await context.previous_epoch()
                    error = self._report(run, context, epochs)
                    if group and last_good <= seen - seen % group:
                        ledger.set_aside(receipts_of(run.rows))  # It waits for a good row.
                        unfilled.append((run, error))
                    elif self._leave_holes:
                        await outbox.send(run)
                    else:
                        ledger.drop(run.rows)
                    seen += 1
                    continue
                epochs.good(int(run.rows[0, EPOCH]), int(run.rows[-1, EPOCH]))
                if group and first_good is None:
                    first_good = _filled(run[:1], run[:1])  # A copy: once sent, it can be changed in place.
                for at, (hole, error) in enumerate(unfilled, seen - len(unfilled)):
                    is_due = at < seen - seen % group
                    await outbox.send(self._stand_in(hole, run[:1], error) if is_due else hole)
                unfilled.clear()
                seen = last_good = seen + len(run)
                await outbox.send(run)
            del chunk, run
        epochs.end()
        if unfilled and context.resumed and context.shared.replays:
            first_good = await read_first_good(self._before, context)
        for hole, error in unfilled:
            if first_good is not None:
                await outbox.send(self._stand_in(hole, first_good, error))
            elif resumed and not context.shared.replays:  # The good samples went to an earlier run.
                ledger.drop(hole.rows)
            else:
                raise amended(error, "There is no good sample to take its place.")

    def _stand_in(self, hole: Chunk, good: Chunk, error: SampleError) -> Chunk:
        if self._has_read_mask:
            advice = "Its replacement would keep another row's labels. Put CausalLabels after batch."
            raise amended(error, advice)
        return _filled(hole, good)

    def _report(self, row: Chunk, context: Context, epochs: "_BadEpochCheck") -> SampleError:
        failure: Failure = row.data[0]
        if failure.fatal:
            raise raisable(failure.error)
        origin = int(row.rows[0, KEY] % ORIGINS) if len(self._namers) > 1 else 0
        key = self._namers[origin](int(row.rows[0, ID]))
        where = key if isinstance(key, str) else f"sample {key}"
        if len(self._namers) > 1 and isinstance(key, int):
            where += f" of source {origin} of the {self._combination}"
        error = SampleError(f"{where}: {failure.stage} failed: {describe(failure.error)}", key, failure.stage)
        error.__cause__ = failure.error
        if context.shared.on_error == "raise":
            raise amended(error, SKIP_ADVICE)
        epochs.bad(int(row.rows[0, EPOCH]), error)
        context.shared.tolerate(error, (self._namers[origin], key))
        return error


async def read_first_good(stages: Sequence[Stage], context: Context) -> Chunk | None:
    """Run `stages` again from the start of the epoch, up to their first good item."""
    # A separate budget, because the next epoch may hold all of the run's while it waits for this one.
    shared = replace(context.shared, budget=Budget([], None), ledger=Ledger({}))
    again = shared.channel(Meter(), Meter())
    try:
        async with helpers() as tasks:
            tasks.start_soon(run_chain, stages, again, Context(shared, context.epoch))
            async for chunk in again:
                if good := [run for run in _runs(chunk) if len(run) and not run.failed]:
                    return good[0][:1]
    finally:
        again.close()
    return None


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


class _BadEpochCheck:
    """Raises when an epoch has had bad samples and no good one.

    Unless epochs arrive `whole` and in order, good samples may have been dropped, or may be yet to come.
    """

    def __init__(self, resumed: bool, whole: bool) -> None:
        self._resumed = resumed  # The first epoch's good samples may have come before the resume.
        self._whole = whole
        self._last_good, self._streak = -1, 0
        self._first_bad: tuple[int, SampleError] | None = None

    def good(self, first: int, last: int) -> None:
        self._reach(first)
        self._last_good, self._streak, self._first_bad = max(self._last_good, last), 0, None

    def bad(self, epoch: int, error: SampleError) -> None:
        self._reach(epoch)
        self._streak += 1
        if epoch > self._last_good and self._first_bad is None:
            self._first_bad = epoch, error

    def end(self) -> None:
        if self._whole or self._last_good < 0:
            self._raise_if_all_bad()

    def _reach(self, epoch: int) -> None:
        if self._resumed:
            self._resumed, self._last_good = False, epoch
        if self._first_bad and epoch > self._first_bad[0] and (self._whole or self._streak >= _MOST_IN_A_ROW):
            self._raise_if_all_bad()

    def _raise_if_all_bad(self) -> None:
        if self._first_bad is not None:
            epoch, error = self._first_bad
            raise amended(error, f"Every sample that this run got of epoch {epoch} is bad.")
