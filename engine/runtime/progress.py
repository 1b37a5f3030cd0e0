"""What a state says about one-shot streams, so that it and the undelivered items are the remaining work.

A cursor is the place of the last delivered item, but the ledger also settles items past that place, where a
step drops or reorders them. Over a one-shot stream, each stage whose position matters therefore saves a
record of which of its items are settled. All the records are taken at one moment. Until the next delivery,
whatever the run drops after that moment stays among the undelivered items.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from headrace.runtime.backlog import Custody
from headrace.runtime.cursor import encode
from headrace.runtime.ledger import Ledger, Pieces, lock, refusal
from headrace.runtime.values import copied

Settled = Callable[[int], Pieces | None]
"""From `Ledger.tracer`."""

_VERSION = 2  # That of a state with records, which a reader of version 1 would ignore.
_FRESH = "fresh_stages"  # The key by which the user lets stages start afresh from a state that lacks theirs.
_STALE = (
    "the run dropped more than 256 MB of items after its last state was taken, and did not keep them. Call "
    "state_dict again once the run has closed"
)


class Recorder(Protocol):
    """Keeps a stage's record."""

    def record(self, settled: Settled) -> dict[str, Any]:
        """Its key `"cursor"` is encoded later. With a key `"refusal"`, the state cannot resume."""

    def let_go(self) -> None:
        """Settle the items that it keeps open only for the sake of a state."""


class Holder(Protocol):
    """One call of a custom stage."""

    def doubt(self, *, resumes: bool) -> str | None:
        """Why a later run might lose items that it holds, and the remedy. That run `resumes` or not."""


def keys_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a state that `Progress` reads."""
    keys = {name: copied(state[name]) for name in ("heads", "progress", _FRESH) if name in state}
    return keys | ({"version": _VERSION} if "progress" in keys else {})


def cursors_in(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The records in a state that have a cursor of their own."""
    match state.get("progress"):
        case {"steps": [*steps]}:
            return [each for each in steps if isinstance(each, dict) and "cursor" in each]
    return []


class Progress:
    """A run's part in its one-shot streams. It reads the state that the run resumes, and makes later ones."""

    def __init__(self, state: Mapping[str, Any] | None) -> None:
        """Raises ValueError if the state cannot resume exactly."""
        self.resumed, self._state = state is not None, state or {}
        match self._state.get("progress", {"steps": [], "begun": []}):
            case {"refusal": str(cause)}:
                raise refusal(cause)
            case {"steps": [*steps], "begun": [*begun]} if all(isinstance(each, dict) for each in steps):
                self._steps, self._begun = copied(steps), copied(begun)
            case other:
                raise _damaged(other)
        self.custodies: list[Custody] = []
        """One for each place where the run reads a one-shot stream."""
        self.remembers_last = False
        """`saved` may be asked for the moment before the last delivery."""
        self._ledger = Ledger({})
        self._earlier: dict[Any, dict[str, Any]] = {}  # By stage, its record in the state.
        self._recorders: dict[Any, Recorder] = {}  # By stage. A one-shot stream has only one epoch.
        self._holders: list[Holder] = []
        self._unsaved: str | None = None  # Why no state of this run could resume.
        self._moment: dict[str, Any] | None = None  # Unless an item has been delivered since it was taken.
        self._before_last: dict[str, Any] | None = None

    def start(self, ledger: Ledger, stages: Sequence[Any]) -> None:
        self._unsaved = next(filter(None, (stage.unsaved for stage in stages)), None)
        if self._unsaved and "progress" in self._state:
            raise refusal(self._unsaved)
        remembering = [stage.remembers for stage in stages if stage.remembers]
        has_only_counts = "progress" not in self._state and any(self._state.get("cursor", ()))
        if remembering and has_only_counts and self._state.get(_FRESH) is not True:
            raise refusal(
                f"an earlier release saved it, without what {remembering[0]} remembers. If the stages may "
                f"start afresh on the remaining items, set state[{_FRESH!r}] = True (for a Loader, in "
                "state['run'])"
            )
        stages = [stage for stage in stages if stage.saves_progress]
        custodies = [window for window in ledger.windows.values() if isinstance(window, Custody)]
        for backlog in (custody.backlog for custody in custodies):
            if (cause := backlog.refusals.get(self.resumed)) and self.resumed:
                raise refusal(cause)
            if cause:
                del backlog.refusals[False]
                raise ValueError(
                    f"an earlier run on this one-shot stream may have lost items when it closed: {cause}. To "
                    "go on without those items, open the pipeline again."
                )
        steps = self._steps if "progress" in self._state else [{}] * len(stages)
        if len(steps) != len(stages):
            raise _damaged(steps)
        heads = self._state.get("heads", []) if self._state.get("cursor") or any(self._steps) else []
        for at, custody in enumerate(custodies):
            try:
                begun = self._begun[at] if self._begun else ()
                custody.begun = {int(place): (hash, dict(pieces)) for place, hash, pieces in begun}
            except (IndexError, TypeError, ValueError):
                raise _damaged(self._begun) from None
            custody.start("".join(heads[at : at + 1]) if self.resumed else None)
        self._ledger, self.custodies = ledger, custodies
        self._earlier = dict(zip(stages, steps, strict=True))

    def require(self, what: str) -> None:
        """Refuse a state of the first release, which has no records, where its cursor lacks `what`."""
        if self.resumed and "progress" not in self._state:
            raise refusal(f"it lacks {what}. Use a state that this release saved")

    def earlier(self, stage: Any) -> dict[str, Any] | None:
        """The stage's record in the state, which may be empty. With None, the cursor alone tells."""
        return self._earlier[stage] if "progress" in self._state else None

    def follow(self, stage: Any, recorder: Recorder) -> None:
        with lock:
            self._recorders[stage] = recorder

    def watch(self, holder: Holder) -> None:
        with lock:
            self._holders.append(holder)

    def deliver(self, receipt: int) -> None:
        with lock:
            if self.remembers_last and self.custodies:
                self._before_last = self._now()
            if self._moment is not None:
                self._moment = None
                for custody in self.custodies:
                    custody.keep_spent(keep=False)
            self._ledger.settle_one(receipt)

    def _is_stale(self) -> bool:
        """Whether the undelivered items lack some that the last moment counts on."""
        counts_on_them = self._moment is not None and "progress" in self._moment
        return counts_on_them and any(custody.spent is None for custody in self.custodies)

    def _now(self) -> dict[str, Any]:
        """The last moment while that still holds, so that all states between two deliveries are equal."""
        refused = self._moment is not None and "refusal" in self._moment.get("progress", ())
        if self._moment is None or self._is_stale() or (refused and not self.custodies[0].closed):
            settled = self._ledger.tracer()
            steps = [self._record(stage, settled) for stage in self._earlier]
            begun = [custody.saved_pieces(settled) for custody in self.custodies]
            causes = [*(each.get("refusal") for each in steps), self._doubt(resumes=True)]
            progress: dict[str, Any] = {"steps": steps, "begun": begun}
            if cause := next(filter(None, causes), None):
                progress = {"refusal": cause}
            needed = bool(cause or steps or any(begun))
            for custody in self.custodies:
                custody.keep_spent(keep=needed)
            self._moment = {"progress": progress} if needed else {}
        return self._moment

    def _record(self, stage: Any, settled: Settled) -> dict[str, Any]:
        return self._recorders[stage].record(settled) if stage in self._recorders else self._earlier[stage]

    def _doubt(self, *, resumes: bool) -> str | None:
        return next(filter(None, (holder.doubt(resumes=resumes) for holder in self._holders)), None)

    def check_savable(self) -> None:
        """Refuse the first state that is asked for, and not its resume, when the work would be lost."""
        if self._unsaved:
            raise ValueError(
                "no state of this run could resume exactly, because a one-shot stream cannot be replayed: "
                f"{self._unsaved}."
            )

    def saved(self, *, before_last: bool = False) -> dict[str, Any]:
        """The keys for a state. `before_last` needs `remembers_last`."""
        if not self.custodies:
            return {}
        with lock:
            keys = self._before_last if before_last and self._before_last is not None else self._now()
            heads = [custody.head() for custody in self.custodies]
            for custody in self.custodies:
                if custody.backlog.refusals.get(True) == _STALE and custody.closed:
                    del custody.backlog.refusals[True]
        keys = keys_of(keys | ({"heads": heads} if any(heads) else {}))
        for record in keys.get("progress", {}).get("steps", ()):
            if isinstance(record.get("cursor"), tuple):
                record |= encode(record["cursor"])
        return keys

    def undelivered(self) -> list[Any]:
        with lock:
            if self._is_stale() or any(each.backlog.refusals.get(True) == _STALE for each in self.custodies):
                raise ValueError(f"the undelivered items do not fit the state: {_STALE}.")
            if cause := self._doubt(resumes=False):
                raise ValueError(f"the undelivered items are not all known: {cause}.")
            return [item for custody in self.custodies for item in custody.undelivered()]

    def close(self) -> None:
        """Leave the undelivered items to the next run, which may resume from a state or not."""
        if not self.custodies:
            return
        with lock:
            refusals = {True: _STALE if self._is_stale() else None, False: self._doubt(resumes=False)}
            self._now()
            for custody in self.custodies:
                custody.closed = True  # The spent items have no limit now.
            for recorder in self._recorders.values():
                recorder.let_go()
            for custody in self.custodies:
                custody.backlog.refusals = {resumes: cause for resumes, cause in refusals.items() if cause}
                custody.close()


def _damaged(part: Any) -> ValueError:
    return ValueError(f"the state is damaged: its 'progress' has {part!r:.200}")
