"""Starting and stopping the threads, processes and actors of a run."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from headrace.formats.errors import Error
from headrace.memory.arena import Arena
from headrace.memory.devices import Transfers
from headrace.ops.shard import world_sizes
from headrace.plan.placement import is_elastic, share_of_cluster
from headrace.plan.recipe import Recipe
from headrace.runtime.dispatch import MapStage
from headrace.runtime.graph import Stage
from headrace.runtime.step import Executor, Step
from headrace.runtime.tuning import Autoscaler, Resizable
from headrace.stages.lister import Pull, is_asynchronous, is_pipeline
from headrace.workers.audit import OpenedFiles
from headrace.workers.local import Inline, OnLoop, Threads
from headrace.workers.process import Pool, ProcessProgram
from headrace.workers.ray import RayProgram
from headrace.workers.snapshot import Snapshot
from headrace.workers.supervisor import Program, RemoteExecutor

_MOST_WORKERS, _MOST_TASKS = 32, 128  # The most that a map stage is autoscaled to.
_THREAD_SETS = (
    8  # Further map stages of one kind, as in a concat of many inputs, share these sets of threads.
)


class Executors:
    """A run's executors: one for each map stage, and one for each seeded stream."""

    def __init__(
        self,
        arena: Arena,
        transfers: Transfers | None,
        timeout: float | None,
        inline: Callable[[Callable[[], None]], None],
        pools: dict[int, Pool],
    ) -> None:
        """`inline` hands work to the consumer. New pools are added to `pools`, which the caller closes."""
        self._pools = pools
        self._arena, self._transfers, self._timeout, self._inline = arena, transfers, timeout, inline
        self._resources = ExitStack()
        self._on_loop: list[OnLoop] = []
        self._on_threads: dict[tuple[int, bool], list[Threads]] = {}
        self.programs: list[Program] = []
        self.of_stages: dict[Stage, Executor] = {}
        self.of_streams: dict[int, Executor] = {}
        """Keyed by the `id` of the stream."""
        self.snapshots: list[Snapshot] = []
        self.copied: list[Step] = []
        """The steps that are copied to other processes. The rest are in `local`."""
        self.local: list[Step] = []

    def start(
        self, stages: list[MapStage], streams: list["SeededStream"], workers: int | Pool, *, elastic: bool
    ) -> None:
        """`elastic` means that the user gave no number of workers, so stages may be autoscaled."""
        if in_processes := [stage for stage in stages if stage.on == "process"]:
            self._start_processes(in_processes, workers, elastic)
        if on_ray := [stage for stage in stages if stage.on == "ray"]:
            self._start_actors(on_ray)
        for stage in stages:
            if stage not in self.of_stages:
                self.of_stages[stage] = self._local(stage, elastic)
                self.local += stage.steps
            self._resources.callback(self.of_stages[stage].close)
        for stream in streams:
            if reader := self._reader(stream, workers):
                self._resources.callback(reader.close)
                self.of_streams[id(stream.source)] = reader
        if not (in_processes or self.of_streams or self._transfers):
            self._arena.unshare()

    def _start_processes(self, stages: list[MapStage], workers: int | Pool, elastic: bool) -> None:
        if not isinstance(pool := workers, Pool):
            pool = self._pool(0, _workers_for(stages, pool))
        program = ProcessProgram(pool, [stage.steps for stage in stages], self._arena, self._timeout)
        self._resources.callback(program.close)
        self._sent(program)
        for index, stage in enumerate(stages):
            processes = RemoteExecutor(program, index, stage.tuner.width)
            # Processes cost memory, so they are autoscaled only with concurrency="auto".
            self.of_stages[stage] = _autoscaled(stage, processes) if elastic else processes

    def _start_actors(self, stages: list[MapStage]) -> None:
        """The stages share their actors. Otherwise the first could take every CPU of the cluster."""
        count = max(_workers_for(stages, share_of_cluster()), *(stage.tuner.width for stage in stages))
        steps, sources = [stage.steps for stage in stages], [stage.reads for stage in stages]
        program = RayProgram(steps, sources, self._timeout)
        self._resources.callback(program.close)
        program.supervisor.grow(count, program)
        self._sent(program)
        for index, stage in enumerate(stages):
            self.of_stages[stage] = RemoteExecutor(program, index, stage.tuner.width)

    def _local(self, stage: MapStage, elastic: bool) -> Executor:
        if stage.on == "inline":
            return Inline(stage.steps, self._inline)
        if stage.on == "device" and self._transfers is not None:
            return Threads(stage.steps, stage.tuner.width, self._timeout, self._transfers.working)
        if stage.on == "loop":
            self._on_loop.append(tasks := OnLoop(stage.steps[0], stage.tuner.width, self._timeout))
            return _autoscaled(stage, tasks)
        width = stage.tuner.width  # A function with concurrency=1 thus stays on one thread.
        alike = self._on_threads.setdefault((width, any(step.runs_user_code for step in stage.steps)), [])
        sharing = alike[-_THREAD_SETS] if len(alike) >= _THREAD_SETS else None
        alike.append(Threads(stage.steps, width, self._timeout, sharing=sharing))
        return _autoscaled(stage, alike[-1], by_default=elastic)

    def _pool(self, key: int, workers: int) -> Pool:
        if key not in self._pools:
            self._pools[key] = Pool(workers)
        return self._pools[key]

    def _sent(self, program: Program) -> None:
        self.programs.append(program)
        self.snapshots.append(program.snapshot)
        self.copied += [step for steps in program.stages for step in steps]

    def watch_files(self) -> OpenedFiles:
        """Log the files that local workers open. Call this before any worker loads its steps."""
        opened = self._resources.enter_context(closing(OpenedFiles()))
        for snapshot in self.snapshots:
            snapshot.setup.opened_files = opened.address if snapshot.local else None
        return opened

    def _reader(self, stream: "SeededStream", workers: int | Pool) -> Executor | None:
        """A process of the stream's own, which keeps its iterator, or failing that the consumer's thread."""
        steps, asynchronous = [Pull(stream.source)], is_asynchronous(stream.source)
        if workers or asynchronous:
            with suppress(Error):
                program = ProcessProgram(self._pool(id(stream.source), 1), [steps], self._arena, None)
                if not program.snapshot.lacks:
                    self._sent(program)
                    return RemoteExecutor(program, 0, 1)
                program.close()
            self._pools.pop(id(stream.source)).close()
            if asynchronous or not stream.required:
                return None
        self.local += steps
        return Inline(steps, self._inline)

    async def drain(self) -> None:
        """Let the tasks of map stages on the loop run their clean-ups."""
        for executor in self._on_loop:
            await executor.drain()

    def close(self) -> None:
        self._resources.close()


class SeededStream(NamedTuple):
    source: Any
    required: bool
    """If the stream cannot go to a worker, read it in the consumer's thread, so that it is still seeded."""


def seeded_streams(recipe: Recipe) -> list[SeededStream]:
    """The streams that can be started again, and are sharded or were given `on="process"` or `"ray"`."""
    streams = {}
    for leaf, operations in recipe.leaves():
        source, ranks = leaf.source, max(world_sizes(operations), default=0)
        if (
            ranks > 1
            and isinstance(source, set | frozenset)
            and any(type(item) is not int for item in source)
        ):
            raise ValueError(
                "a set has another order on each rank, so it cannot be sharded. Pass sorted(...)"
            )
        if leaf.indexed or leaf.one_shot or is_pipeline(source) or (is_asynchronous(source) and ranks < 2):
            continue
        if (asked := leaf.start.on in ("process", "ray")) or ranks:
            streams[id(source)] = SeededStream(source, asked or ranks > 1)
    return list(streams.values())


def _autoscaled(stage: MapStage, executor: Resizable, *, by_default: bool = False) -> Executor:
    if not is_elastic(stage.steps, by_default=by_default):
        return executor
    return Autoscaler(executor, stage.tuner, _MOST_TASKS if stage.on == "loop" else _MOST_WORKERS)


def _workers_for(stages: list[MapStage], workers: int) -> int:
    return min(sum(stage.tuner.width for stage in stages), workers)
