"""Starting and stopping the threads, processes and actors of a run."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from headrace.formats.errors import Error
from headrace.memory.arena import Arena
from headrace.memory.device import Transfers
from headrace.ops.shard import world_sizes
from headrace.plan.joining import is_elastic, share_of_cluster
from headrace.plan.recipe import Recipe
from headrace.stages.chain import Stage
from headrace.stages.hop import Hop
from headrace.stages.seeded_stream import Pull, is_asynchronous, is_pipeline
from headrace.workers.actors import Actors
from headrace.workers.job import Executor, Step
from headrace.workers.local import Inline, OnLoop, Threads
from headrace.workers.opened_files import OpenedFiles
from headrace.workers.pool import InPool, Pool, Program
from headrace.workers.snapshot import Snapshot
from headrace.workers.staffing import Resizable, Staffed
from headrace.workers.supervision import Remote

_MOST_WORKERS, _MOST_TASKS = 32, 128  # For an elastic hop.


class Executors:
    """One for each hop, and one for each seeded stream."""

    def __init__(
        self,
        arena: Arena,
        transfers: Transfers | None,
        timeout: float | None,
        inline: Callable[[Callable[[], None]], None],
        pools: dict[int, Pool],
    ) -> None:
        """`inline` hands work to the consumer. The caller closes `pools`, to which any new ones are added."""
        self._pools = pools
        self._arena, self._transfers, self._timeout, self._inline = arena, transfers, timeout, inline
        self._resources = ExitStack()
        self._on_loop: list[OnLoop] = []
        self.of_hops: dict[Stage, Executor] = {}
        self.of_streams: dict[int, Executor] = {}
        """By each stream's `id`."""
        self.snapshots: list[Snapshot] = []
        self.copied: list[Step] = []
        """The steps that run on copies, in other processes."""
        self.local: list[Step] = []

    def start(
        self, hops: list[Hop], streams: list["SeededStream"], workers: int | Pool, *, elastic: bool
    ) -> None:
        """`elastic` says that the user left the number of workers to us."""
        if in_processes := [hop for hop in hops if hop.on == "process"]:
            self._start_processes(in_processes, workers, elastic)
        if on_ray := [hop for hop in hops if hop.on == "ray"]:
            self._start_actors(on_ray)
        for hop in hops:
            if hop not in self.of_hops:
                self.of_hops[hop] = self._local(hop, elastic)
                self.local += hop.steps
            self._resources.callback(self.of_hops[hop].close)
        for stream in streams:
            if reader := self._reader(stream, workers):
                self._resources.callback(reader.close)
                self.of_streams[id(stream.source)] = reader
        if not (in_processes or self.of_streams or self._transfers):
            self._arena.unshare()

    def _start_processes(self, hops: list[Hop], workers: int | Pool, elastic: bool) -> None:
        if not isinstance(pool := workers, Pool):
            pool = self._pool(0, _needed(hops, pool))
        program = Program(pool, [hop.steps for hop in hops], self._arena, self._timeout)
        self._resources.callback(program.close)
        self._sent(program.snapshot, program.hops)
        for index, hop in enumerate(hops):
            processes = InPool(pool, program, index, hop.pace.width)
            # Each process costs memory, so even our own steps have to ask for more.
            self.of_hops[hop] = _staffed(hop, processes) if elastic else processes

    def _start_actors(self, hops: list[Hop]) -> None:
        """Hops share their actors, or the first could take every CPU of the cluster."""
        count = max(_needed(hops, share_of_cluster()), *(hop.pace.width for hop in hops))
        steps, sources = [hop.steps for hop in hops], [hop.reads for hop in hops]
        actors = Actors(steps, sources, count, self._timeout)
        self._resources.callback(actors.close)
        self._sent(actors.snapshot, steps)
        self.of_hops |= {hop: Remote(actors, index, hop.pace.width) for index, hop in enumerate(hops)}

    def _local(self, hop: Hop, elastic: bool) -> Executor:
        if hop.on == "inline":
            return Inline(hop.steps, self._inline)
        if hop.on == "device" and self._transfers is not None:
            return Threads(hop.steps, hop.pace.width, self._timeout, self._transfers.working)
        if hop.on == "loop":
            self._on_loop.append(tasks := OnLoop(hop.steps[0], hop.pace.width, self._timeout))
            return _staffed(hop, tasks)
        return _staffed(hop, Threads(hop.steps, hop.pace.width, self._timeout), by_default=elastic)

    def _pool(self, key: int, workers: int) -> Pool:
        if key not in self._pools:
            self._pools[key] = Pool(workers)
        return self._pools[key]

    def _sent(self, snapshot: Snapshot, hops: Sequence[Sequence[Step]]) -> None:
        self.snapshots.append(snapshot)
        self.copied += [step for steps in hops for step in steps]

    def watch_files(self) -> OpenedFiles:
        """Before any worker has loaded its steps."""
        opened = self._resources.enter_context(closing(OpenedFiles()))
        for snapshot in self.snapshots:
            snapshot.setup.opened_files = opened.address if snapshot.local else None
        return opened

    def _reader(self, stream: "SeededStream", workers: int | Pool) -> Executor | None:
        """A worker of its own, where it keeps its place. Else the consumer's thread, which is seeded too."""
        steps, asynchronous = [Pull(stream.source)], is_asynchronous(stream.source)
        if workers or asynchronous:
            with suppress(Error):
                program = Program(self._pool(id(stream.source), 1), [steps], self._arena, None)
                if not program.snapshot.lacks:
                    self._sent(program.snapshot, program.hops)
                    return Remote(program, 0, 1)
                program.close()
            self._pools.pop(id(stream.source)).close()
            if asynchronous or not stream.must:
                return None
        self.local += steps
        return Inline(steps, self._inline)

    async def drain(self) -> None:
        """Let the tasks of hops on the loop run their clean-ups."""
        for executor in self._on_loop:
            await executor.drain()

    def close(self) -> None:
        self._resources.close()


class SeededStream(NamedTuple):
    source: Any
    must: bool
    """If it cannot leave this process, it is worth the consumer's time to have it seeded."""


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


def _staffed(hop: Hop, executor: Resizable, *, by_default: bool = False) -> Executor:
    if not is_elastic(hop.steps, by_default=by_default):
        return executor
    return Staffed(executor, hop.pace, _MOST_TASKS if hop.on == "loop" else _MOST_WORKERS)


def _needed(hops: list[Hop], workers: int) -> int:
    return min(sum(hop.pace.width for hop in hops), workers)
