"""Starting and stopping the threads, processes and actors of a run."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from headrace.formats.errors import Error
from headrace.memory.arena import Arena
from headrace.memory.device import Transfers
from headrace.plan import recipe as r
from headrace.plan.joining import is_elastic, share_of_cluster
from headrace.stages.chain import Stage
from headrace.stages.hop import Hop
from headrace.stages.seeded_stream import Pull, is_asynchronous
from headrace.workers.actors import Actors
from headrace.workers.job import Executor
from headrace.workers.local import Inline, OnLoop, Threads
from headrace.workers.pool import InPool, Pool, Program
from headrace.workers.staffing import Resizable, Staffed
from headrace.workers.supervision import Remote

_MOST_WORKERS, _MOST_TASKS = 32, 128  # For an elastic hop.
_log = logging.getLogger("headrace")


class Executors:
    """One for each hop, and one for each seeded stream."""

    def __init__(
        self,
        arena: Arena,
        transfers: Transfers | None,
        timeout: float | None,
        inline: Callable[[Callable[[], None]], None],
    ) -> None:
        """`inline` hands work to the consumer."""
        self._arena, self._transfers, self._timeout, self._inline = arena, transfers, timeout, inline
        self._resources = ExitStack()
        self._on_loop: list[OnLoop] = []
        self.of_hops: dict[Stage, Executor] = {}
        self.of_streams: dict[int, Executor] = {}
        """By each stream's `id`."""

    def start(self, hops: list[Hop], streams: list[Any], workers: int | Pool, *, elastic: bool) -> None:
        """`elastic` says that the user left the number of workers to us."""
        if in_processes := [hop for hop in hops if hop.on == "process"]:
            self._start_processes(in_processes, workers, elastic)
        if on_ray := [hop for hop in hops if hop.on == "ray"]:
            self._start_actors(on_ray)
        for hop in hops:
            if hop not in self.of_hops:
                self.of_hops[hop] = self._local(hop, elastic)
            self._resources.callback(self.of_hops[hop].close)
        for stream in streams:
            if reader := self._own_worker(stream) if workers else Inline([Pull(stream)], self._inline):
                self._resources.callback(reader.close)
                self.of_streams[id(stream)] = reader
        if not (in_processes or self.of_streams or self._transfers):
            self._arena.unshare()

    def _start_processes(self, hops: list[Hop], workers: int | Pool, elastic: bool) -> None:
        if not isinstance(pool := workers, Pool):
            pool = self._resources.enter_context(Pool(_needed(hops, pool)))
        program = Program(pool, [hop.steps for hop in hops], self._arena, self._timeout)
        self._resources.callback(program.close)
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

    def _own_worker(self, stream: Any) -> Executor | None:
        """A stream keeps its place in one process."""
        pool = self._resources.enter_context(Pool(1))
        try:
            return Remote(Program(pool, [[Pull(stream)]], self._arena, None), 0, 1)
        except Error as error:
            pool.close()
            _log.warning("Reading a stream on a thread, with no seeding, since %s", error)
            return None

    async def drain(self) -> None:
        """Let the tasks of hops on the loop run their clean-ups."""
        for executor in self._on_loop:
            await executor.drain()

    def close(self) -> None:
        self._resources.close()


def seeded_streams(recipe: r.Recipe) -> list[Any]:
    """The streams that were given `on="process"` or `"ray"`, and that can be started again there."""
    if isinstance(recipe.source, r.Mixture):
        found = {id(stream): stream for part in recipe.source.recipes for stream in seeded_streams(part)}
        return list(found.values())
    stays = recipe.indexed or recipe.one_shot or is_asynchronous(recipe.source)
    return [recipe.source] if recipe.on in ("process", "ray") and not stays else []


def _staffed(hop: Hop, executor: Resizable, *, by_default: bool = False) -> Executor:
    if not is_elastic(hop.steps, by_default=by_default):
        return executor
    return Staffed(executor, hop.pace, _MOST_TASKS if hop.on == "loop" else _MOST_WORKERS)


def _needed(hops: list[Hop], workers: int) -> int:
    return min(sum(hop.pace.width for hop in hops), workers)
