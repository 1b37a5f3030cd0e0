"""What a run owns: its plan, its executors and its buffers."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from headrace.channels.budget import Budget
from headrace.channels.stats import Meter
from headrace.channels.timeline import Timeline
from headrace.formats.errors import Error
from headrace.memory import devices
from headrace.memory.arena import Arena
from headrace.memory.device import Transfers
from headrace.plan import recipe as r
from headrace.plan import state as states
from headrace.plan.compile import compile_recipe
from headrace.plan.joining import share_of_cluster
from headrace.stages.chain import Chunks, Pass, Shared, Stage, run_chain
from headrace.stages.epochs import Epochs
from headrace.stages.hop import Hop
from headrace.stages.screen import Tolerance
from headrace.stages.seeded_stream import Pull, is_asynchronous
from headrace.workers.actors import Actors
from headrace.workers.cpus import usable_cpus
from headrace.workers.job import Executor
from headrace.workers.local import Inline, OnLoop, Threads
from headrace.workers.pool import Pool, Program
from headrace.workers.supervision import Remote

_CHUNKS_PER_WORKER = 16
_log = logging.getLogger("headrace")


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


class Runtime:
    """`prepare` and `release` block, so they run off the loop; the rest runs on it."""

    def __init__(self, recipe: r.Recipe, options: Options) -> None:
        self.recipe, self._options = recipe, options
        self._device = next((op.device for op in recipe.operations if isinstance(op, r.ToDevice)), "cpu")
        self._current_device = 0 if self._device == "cpu" else devices.current_index()
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._released = False
        self.prepared = False
        self.cursor: tuple[int, ...] = ()
        self.tolerance = Tolerance(options.max_errors)
        self.transfers: Transfers | None = None
        self.timeline: Timeline | None = None
        self.epochs: Epochs | None = None
        """Set before the run starts, it runs the plan epoch after epoch, for a Loader."""

    def prepare(self, inline: Callable[[Callable[[], None]], None]) -> None:
        """List the data, check the state and start the workers. `inline` hands work to the consumer."""
        recipe, options = self.recipe, self._options
        workers = usable_cpus() if options.workers is None else options.workers
        count = workers.workers if isinstance(workers, Pool) else workers
        self.identity = states.identity(recipe)
        with ExitStack() as resources:
            self._arena = Arena()
            resources.callback(self._arena.close)
            if device := devices.open_device(self._device, self._current_device):
                self.transfers = Transfers(device, self._arena)
                resources.callback(self.transfers.close)
            self.plan = compile_recipe(recipe, count, options.join, self.transfers)
            for closer in self.plan.closers:
                resources.callback(closer)
            if options.trace is not None:
                self.timeline = resources.enter_context(closing(Timeline(options.trace)))
                for number, meter in enumerate(self.plan.meters, 1):  # As `explain` numbers them.
                    meter.trace = partial(self.timeline.add, f"{number}. {meter.place or 'loop'}")
            if options.state is not None:
                self.cursor = states.cursor_of(options.state, self.identity, self.plan.cursor_width)

            self._executors: dict[Stage, Executor] = {}
            if remote := [hop for hop in self.plan.hops if hop.on == "process"]:
                pool = (
                    workers
                    if isinstance(workers, Pool)
                    else resources.enter_context(Pool(_needed(remote, count)))
                )
                program = Program(pool, [hop.steps for hop in remote], self._arena, options.timeout)
                resources.callback(program.close)
                self._executors = {
                    hop: Remote(program, index, hop.pace.width) for index, hop in enumerate(remote)
                }
            if on_ray := [hop for hop in self.plan.hops if hop.on == "ray"]:
                self._start_actors(on_ray, resources)
            for hop in self.plan.hops:
                if hop not in self._executors:
                    self._executors[hop] = self._local(hop, inline)
                resources.callback(self._executors[hop].close)
            self._stream_readers: dict[int, Executor] = {}
            for stream in _seeded_streams(recipe):
                self._start_reader(stream, resources, None if count else inline)
            if not (remote or self._stream_readers or self.transfers):
                self._arena.unshare()
            if self.epochs is not None:
                # With no workers, the next epoch's work would only delay the consumer's last batches.
                ahead = 0 if count == 0 or recipe.one_shot else 1
                self.epochs.repeat(self.plan.stages, self.plan.cursor_width, ahead=ahead)

            with self._lock:
                if self._released:
                    raise Error("the run was closed while it was starting")
                self._resources, self.prepared = resources.pop_all(), True

    def _start_actors(self, hops: list[Hop], resources: ExitStack) -> None:
        """Hops share their actors, or the first could take every CPU of the cluster."""
        count = max(_needed(hops, share_of_cluster()), *(hop.pace.width for hop in hops))
        actors = Actors(
            [hop.steps for hop in hops], [hop.reads for hop in hops], count, self._options.timeout
        )
        resources.callback(actors.close)
        self._executors |= {hop: Remote(actors, index, hop.pace.width) for index, hop in enumerate(hops)}

    def _start_reader(
        self, stream: Any, resources: ExitStack, inline: Callable[[Callable[[], None]], None] | None
    ) -> None:
        """A stream keeps its place in one process, so it has a worker of its own."""
        reader: Executor
        if inline is not None:
            reader = Inline([Pull(stream)], inline)
        else:
            pool = resources.enter_context(Pool(1))
            try:
                reader = Remote(Program(pool, [[Pull(stream)]], self._arena, None), 0, 1)
            except Error as error:
                pool.close()
                _log.warning("Reading a stream on a thread, with no seeding, since %s", error)
                return
        resources.callback(reader.close)
        self._stream_readers[id(stream)] = reader

    def _local(self, hop: Hop, inline: Callable[[Callable[[], None]], None]) -> Executor:
        width, timeout = hop.pace.width, self._options.timeout
        if hop.on == "inline":
            return Inline(hop.steps, inline)
        if hop.on == "loop":
            return OnLoop(hop.steps[0], width, timeout)
        if hop.on == "device" and self.transfers is not None:
            return Threads(hop.steps, width, timeout, self.transfers.working)
        return Threads(hop.steps, width, timeout)

    def connect(self) -> Chunks:
        """The channel that the consumer reads."""
        plan, options = self.plan, self._options
        self.budget = Budget(plan.paces, options.memory_limit)
        capacity = _CHUNKS_PER_WORKER * max((hop.pace.width for hop in plan.hops), default=1) + plan.prefetch
        self._shared = Shared(
            self.budget,
            self._arena,
            self._executors,
            capacity,
            not self.recipe.one_shot,
            options.on_error,
            self.tolerance,
            self._stream_readers,
        )
        output = self._shared.channel(plan.stages[-1].meter, Meter())
        self.budget.has_output = output.has_cargo
        return output

    async def run(self, output: Chunks) -> None:
        try:
            stages = self.plan.stages if self.epochs is None else [self.epochs]
            await run_chain(stages, output, Pass(self._shared, cursor=self.cursor))
        finally:
            output.finish(Error("the run was cancelled"))
            with anyio.CancelScope(shield=True):
                for executor in self._executors.values():
                    if isinstance(executor, OnLoop):
                        await executor.drain()

    def release(self) -> None:
        with self._lock:
            self._released = True
            self._resources.close()


def _seeded_streams(recipe: r.Recipe) -> list[Any]:
    """The streams that were given `on="process"` or `"ray"`, and that can be started again there."""
    if isinstance(recipe.source, r.Mixture):
        found = {id(stream): stream for part in recipe.source.recipes for stream in _seeded_streams(part)}
        return list(found.values())
    stays = recipe.indexed or recipe.one_shot or is_asynchronous(recipe.source)
    return [recipe.source] if recipe.on in ("process", "ray") and not stays else []


def _needed(hops: list[Hop], workers: int) -> int:
    return min(sum(hop.pace.width for hop in hops), workers)
