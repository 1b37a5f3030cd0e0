"""What a run owns: its plan, its executors and its buffers."""

import asyncio
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from headrace.dependencies import Dependencies
from headrace.executors import Executors, seeded_streams
from headrace.formats.errors import Error
from headrace.formats.source import Source, is_copied, promises
from headrace.memory import devices
from headrace.memory.arena import Arena
from headrace.memory.devices import Transfers
from headrace.ops.cache import stamped_sources
from headrace.ops.changes import fitted
from headrace.ops.delivery import device_of
from headrace.ops.ranks import agreeing_group, check_return, common_name, with_agreement
from headrace.ops.stage import UserStage
from headrace.plan import state as states
from headrace.plan.contents import item_contents
from headrace.plan.planner import Plan, compile_recipe
from headrace.plan.recipe import Recipe
from headrace.runtime.agreement import Agreement
from headrace.runtime.backlog import Custody, backlog_of
from headrace.runtime.budget import Budget
from headrace.runtime.epochs import Output, Position
from headrace.runtime.error_policy import ErrorLog
from headrace.runtime.graph import Shared, Stage
from headrace.runtime.ledger import Ledger, Window
from headrace.runtime.progress import Progress
from headrace.runtime.stats import Meter, Timeline
from headrace.stages.lister import Lister, StreamLister, is_one_shot
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather
from headrace.workers.launchers import usable_cpus
from headrace.workers.process import Pool

_CHUNKS_PER_WORKER = 16


@dataclass(frozen=True)
class Options:
    workers: int | Pool | None
    state: Mapping[str, Any] | None
    on_error: str
    max_errors: int | None
    timeout: float | None
    memory_limit: int | None
    join: bool
    trace: str | None
    epoch: int
    max_ahead: int | None


class Runtime:
    """`prepare` and `release` block, so they run off the loop; the rest runs on it."""

    def __init__(self, recipe: Recipe, options: Options) -> None:
        self.recipe, self._options = recipe, options
        self._device = device_of(recipe)
        self._current_device = 0 if self._device == "cpu" else devices.current_index()
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._released = False
        self.prepared = False
        self.output = Output(Position(options.epoch))
        self.pools: dict[int, Pool] = {}
        """Its own worker processes. A run that follows it may take them over."""
        self.earlier: list[Meter] = []
        """The meters of the run that it follows."""
        self._replaced_earlier = 0
        self.error_log = ErrorLog(options.max_errors)
        self.ledger = Ledger({})
        self.progress = Progress(options.state)
        self.transfers: Transfers | None = None
        self.timeline: Timeline | None = None
        self._agreement: Agreement | None = None
        self.for_loader = False
        """It will serve many epochs, so it must notice changes between them."""

    def begin(self, position: Position, loader: str = "") -> None:
        """Start one of the consumer's loops. `loader` is the name that all ranks give its Loader.

        Raises:
            ValueError: The ranks would not end together.
        """
        if (group := agreeing_group(self.recipe)) is not None:
            name = loader or common_name(self.recipe)
            self._agreement = Agreement(group, name, position.epoch, self._agreement)
        elif self._agreement is not None:
            raise Error("this Loader's process group has been destroyed. Make another Loader")
        self.output.seek(position, self._agreement)

    def leave(self) -> None:
        """Tell the other ranks that this one has left its loop, and will start no other."""
        if self._agreement is not None:
            self._agreement.close()

    def prepare(self, inline: Callable[[Callable[[], None]], None]) -> None:
        """List the data, check the state and start the workers. `inline` hands work to the consumer."""
        state = self._options.state
        if state is not None:
            self.recipe, state = fitted(self.recipe, state, self._options.epoch)
        recipe, options = self.recipe, self._options
        workers = usable_cpus() if options.workers is None else options.workers
        count = workers.workers if isinstance(workers, Pool) else workers
        with ExitStack() as resources:
            for source in stamped_sources(recipe):
                resources.enter_context(source._file_access.expecting_stamps())
            self.identity = states.identity(recipe)
            resources.callback(self._close_pools)
            self._arena = Arena()
            resources.callback(self._arena.close)
            if device := devices.open_device(self._device, self._current_device):
                self.transfers = Transfers(device, self._arena)
                resources.callback(self.transfers.close)
            whole = recipe if self._agreement is None else with_agreement(recipe, self.output)
            self.plan = compile_recipe(whole, count, options.join, self.transfers)
            for closer in self.plan.closers:
                resources.callback(closer)
            self.ledger = Ledger(_windows(self.plan.all_stages, options.max_ahead))
            for opener in self.plan.openers:
                opener()
            if options.trace is not None:
                self.timeline = resources.enter_context(closing(Timeline(options.trace)))
                for number, meter in enumerate(self.plan.meters, 1):  # As `explain` numbers them.
                    meter.trace = partial(self.timeline.add, f"{number}. {meter.place or 'loop'}")
            if state is not None:
                cursor = states.cursor_of(state, self.identity, self.plan.cursor_width)
                self.output.seek(Position(options.epoch, cursor))
            resources.callback(self.progress.close)
            self.progress.start(self.ledger, self.plan.all_stages)

            self._executors = Executors(self._arena, self.transfers, options.timeout, inline, self.pools)
            resources.callback(self._executors.close)
            self._executors.start(
                self.plan.map_stages, seeded_streams(recipe), workers, elastic=options.workers is None
            )
            self.prepare_steps()
            if self.for_loader:
                self.changes = Changes(recipe, self.plan, self._executors)
                self.output.on_reading_ahead = self.changes.opened.start
                # With no workers, the next epoch's work would only delay the consumer's last batches.
                self.changes.allow_reading_ahead &= count > 0
                # A run that replaces a stale one waits an epoch: what changed once may change every epoch.
                self.output.reads_ahead = self.changes.allow_reading_ahead and not self.earlier
            for meter, earlier in zip(self.plan.meters, self.earlier, strict=False):
                meter.resume(earlier)

            with self._lock:
                if self._released:
                    raise Error("the run was closed while it was starting")
                self._resources, self.prepared = resources.pop_all(), True

    @property
    def replaced_workers(self) -> int:
        programs = self._executors.programs if self.prepared else []
        return self._replaced_earlier + sum(program.replaced_workers for program in programs)

    def generator_loops(self) -> list[asyncio.AbstractEventLoop]:
        """The loops on which earlier runs began to read its async generators."""
        kept = (backlog_of(leaf.source) for leaf, _ in self.recipe.leaves() if leaf.one_shot)
        return [each.loop for each in kept if each.loop is not None]

    def prepare_steps(self) -> None:
        for step in self._executors.local:
            step.prepare()

    def follow(self, other: "Runtime") -> None:
        """Before this starts and `other` is released, take over its workers, errors and stats."""
        self.pools, other.pools = other.pools, {}
        self.error_log, self.earlier = other.error_log, other.plan.meters
        self._replaced_earlier = other.replaced_workers

    def _close_pools(self) -> None:
        while self.pools:
            self.pools.popitem()[1].close()

    def connect(self) -> None:
        """Make what the stages share."""
        plan, options = self.plan, self._options
        self.budget = Budget(plan.tuners, options.memory_limit)
        capacity = (
            _CHUNKS_PER_WORKER * max((stage.tuner.width for stage in plan.map_stages), default=1)
            + plan.prefetch
        )
        self._shared = Shared(
            self.budget,
            self._arena,
            self._executors.of_stages,
            capacity,
            not self.recipe.one_shot,
            options.timeout is not None,
            options.on_error,
            self.error_log,
            self._executors.of_streams,
            self.ledger,
            self.progress,
            partial(check_return, self.recipe, []),
            self.output.deliveries,
        )
        self.budget.has_output = self.output.is_ready

    async def run(self) -> None:
        try:
            await self.output.serve(self.plan.stages, self._shared, self.plan.cursor_width)
        finally:
            with anyio.CancelScope(shield=True):
                await self._executors.drain()

    def release(self) -> None:
        with self._lock:
            self._released = True
            self._resources.close()
            self._close_pools()
        self.leave()


def _windows(stages: Sequence[Stage], max_ahead: int | None) -> dict[Any, Window]:
    """The window of each lister that needs one. They share `max_ahead`, each getting at least its demand."""
    demands = {stage: stage.demand for stage in stages if stage.demand is not None}
    needs = {stage: demand.least({}) for stage, demand in demands.items()}
    if max_ahead is not None and max_ahead < (least := sum(needs.values())):
        whose = "the source" if len(needs) == 1 else f"the {len(needs)} sources together"
        raise ValueError(
            f"max_ahead={max_ahead} could stall this pipeline for ever: its batches, buffers and shards hold "
            f"{least} items of {whose} before it delivers one. Raise max_ahead to {least}, make those "
            "smaller, or give batch a max_wait."
        )
    windows: dict[Any, Window] = {}
    for stage, need in needs.items():
        limit = math.inf if max_ahead is None else need + (max_ahead - least) // len(needs)
        if isinstance(stage, StreamLister) and is_one_shot(stage.source):
            windows[stage] = Custody(stage.source, limit, demands[stage], item_contents)
        elif max_ahead is not None:
            windows[stage] = Window(limit, demands[stage])
    return windows


class Changes:
    """Tells whether a Loader's run still fits the user's code and data, of which its workers have copies."""

    def __init__(self, recipe: Recipe, plan: Plan, executors: Executors) -> None:
        self._recipe, self._executors, self._lengths = recipe, executors, _lengths(recipe)
        self.samples = any(isinstance(stage, Lister) and stage.order.calls_user for stage in plan.all_stages)
        """The order has a function of the user's, whose answers the run remembers."""
        self.has_users_data = bool(self._lengths)
        """A source is one whose samples the user can change."""
        streams = sum(isinstance(stage, StreamLister) for stage in plan.all_stages)
        # The user's code in this process may change and change back, so work done ahead cannot be checked.
        live = (
            self.samples
            or any(isinstance(stage, UserStage) for stage in plan.all_stages)
            or any(step.runs_user_code for step in executors.local)
            or streams > len(executors.of_streams)
        )
        # Where only built-ins run, reading ahead gains less than a look at the user's arrays would cost.
        data = [step for step in executors.local if isinstance(step, Gather | Parse) and not live]
        # A step that reads through a shallow copy would miss an attribute that is set on the original.
        originals = [
            each for each in _mutable_sources(recipe) if isinstance(each, Source) and is_copied(each)
        ]
        watched = *executors.copied, *(data if executors.copied else ()), *originals
        self._found = Dependencies(*watched, watch=True)
        unseen = self.has_users_data and not executors.copied
        self.allow_reading_ahead = not (live or unseen or self._found.shared)
        self.opened = executors.watch_files()

    def any(self) -> bool:
        """Whether anything has changed since this was made. It blocks."""
        if _lengths(self._recipe) != self._lengths or self.opened.have_changed():
            return True
        return self._found.changed() or any(snapshot.is_stale() for snapshot in self._executors.snapshots)


def _lengths(recipe: Recipe) -> list[int]:
    return list(map(len, _mutable_sources(recipe)))


def _mutable_sources(recipe: Recipe) -> list[Any]:
    """The indexed sources that the user can change."""
    sources = (leaf.source for leaf, _ in recipe.leaves() if leaf.indexed)
    return [each for each in sources if not isinstance(each, range) and not promises(each, "immutable")]
