"""Placement: which steps share a map stage, on which executor it runs, and with how many workers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.runtime.step import AUTO, Step
from headrace.runtime.tuning import BULK, REMOTE, USUAL, ChunkLimits
from headrace.stages.batcher import Collate, Pack
from headrace.stages.parser import Parse
from headrace.stages.reader import Gather, GetItem, Read, SourceStep
from headrace.stages.transformer import Fused
from headrace.steps import Call
from headrace.workers.launchers import world
from headrace.workers.ray import cluster_cpus

_LOOP_WIDTH = 16
_DEVICE_WIDTH = 2  # One stream copies while the other's thread runs Python. More only queue for the GIL.
_MOST_DECODERS = 8  # More decoding threads than this queue for the GIL, so processes take over.
_SPARE_CHUNKS = 6  # Beyond one for each worker, since a chunk waits for its slowest request to a store.


class Placed(NamedTuple):
    """The steps of one map stage, and how to run them."""

    steps: list[Step]
    on: str
    width: int
    limits: ChunkLimits
    fills_batch: bool
    source: Any
    """The source that the steps read, if any."""


def place_steps(steps: list[Step], source: Any, workers: int, *, join: bool) -> list[Placed]:
    """Group neighbouring steps into map stages. Without `join`, only those on a device are grouped."""
    steps = [_place_reading(step, workers) for step in steps]
    steps = _spread_decoders(_split_for_ray(steps, workers, source), workers)
    groups: list[list[Step]] = []
    for step in steps:
        if groups and _can_join(groups[-1], step) and (join or step.on == "device"):
            groups[-1].append(step)
        else:
            groups.append([step])
    return [_placed(group, source, workers) for group in groups]


def _placed(steps: list[Step], source: Any, workers: int) -> Placed:
    on, width = _executor_and_width(steps, workers)
    steps = [
        step.replace(outlives_job=True) if any(later.runs_user_code for later in steps[at + 1 :]) else step
        for at, step in enumerate(steps)
    ]
    for at, later in enumerate(steps[1:]):
        if later.takes_unread:
            steps[at] = steps[at].replace(leaves_unread=later.takes_unread)
    fills = isinstance(steps[-1], Pack) and not any(step.drops_rows for step in steps)
    if fills and len(steps) > 1:
        adopts = isinstance(steps[-2], Parse) and steps[-2].fresh_columns
        steps[-2:] = steps[-2].replace(fills_batch=True), steps[-1].replace(adopts=adopts)
    reads = any(isinstance(step, Read | Parse) for step in steps)
    limits = _limits_of(steps, on)
    if isinstance(steps[0], SourceStep) and on == "thread":  # Or the threads would evict each other's blocks.
        limits = limits._replace(total_rows=steps[0].window_rows)
    return Placed(steps, on, width, limits, fills, source if reads else None)


def _executor_and_width(steps: list[Step], workers: int) -> tuple[str, int]:
    """A map stage's kind of executor, and how many chunks it works on at once."""
    on = _executor_of(steps)
    if on is None or (on in ("process", "ray") and not workers):
        on = "thread" if workers else "inline"
    if on == "ray":
        return on, _concurrency_of(steps) or share_of_cluster()
    default = {"loop": _LOOP_WIDTH, "device": _DEVICE_WIDTH}.get(on, max(workers, 1))
    width = _concurrency_of(steps) or default
    return on, min(width, default) if on in ("process", "inline") else width


def is_elastic(steps: Sequence[Step], *, by_default: bool) -> bool:
    """Whether a map stage finds its own width. The user's code may rely on a fixed one, so it must ask."""
    asked = _concurrency_of(steps)
    return asked == AUTO or (by_default and asked is None and not any(step.runs_user_code for step in steps))


def share_of_cluster() -> int:
    """This rank's share of Ray's CPUs. The first rank to ask would otherwise leave none for the rest."""
    return max(cluster_cpus() // world().size, 1)


def _place_reading(step: Step, workers: int) -> Step:
    """Place the step that reads a source's files, unless the user has."""
    if step.on or not (isinstance(step, Read) or (isinstance(step, Parse) and step.opaque)):
        return step
    if step.remote:
        on = "loop" if isinstance(step, Read) else "thread"
        return step.replace(on=on, concurrency=max(workers, 2) + _SPARE_CHUNKS)
    if isinstance(step, Read) and step.long_reads:
        return step.replace(on="loop", concurrency=max(workers, 2))
    return step.replace(on="thread") if step.shares_state and workers else step


def _split_for_ray(steps: list[Step], workers: int, source: object) -> list[Step]:
    """A source stays on this machine unless it was given on="ray". Built-ins go with the next step on Ray."""
    placed: list[Step] = []
    following: Step | None = None  # The nearest later step that has a place.
    for step in reversed(steps):
        if workers and following is not None and following.on == "ray":
            if step.on is None and isinstance(step, Read | Parse | Gather) and not isinstance(source, range):
                step = step.replace(on="thread")
            elif step.on in (None, "ray") and (not isinstance(step, Call) or isinstance(step, GetItem)):
                step = step.replace(on="ray", concurrency=step.concurrency or following.concurrency)
        placed.insert(0, step)
        following = step if step.on else following
    return placed


def _limits_of(steps: list[Step], on: str) -> ChunkLimits:
    if on == "ray" or any(isinstance(step, SourceStep) and step.remote for step in steps):
        return REMOTE
    fuses = on != "device" and any(isinstance(step, Fused) for step in steps)
    # Large chunks would reach into more windows of blocks than stay inflated.
    quick = not any(
        step.runs_user_code or (isinstance(step, SourceStep) and step.by_blocks) for step in steps
    )
    return BULK if fuses or (quick and any(isinstance(step, Parse | Collate) for step in steps)) else USUAL


def _spread_decoders(steps: list[Step], workers: int) -> list[Step]:
    """Decoding takes long enough to repay starting processes, and a stateless source is sure to pickle."""
    stateless = steps and isinstance(steps[0], Read) and not steps[0].runs_user_code
    if not stateless or workers <= _MOST_DECODERS or _executor_of(steps[1:]) not in (None, "device"):
        return steps
    return [step.replace(on="process") if step.on is None and _decodes(step) else step for step in steps]


def _decodes(step: Step) -> bool:
    return isinstance(step, Fused) and any(transform.decodes_files for transform, _ in step.transforms)


def _executor_of(steps: list[Step]) -> str | None:
    return next((step.on for step in steps if step.on), None)


def _concurrency_of(steps: Sequence[Step]) -> int | None:
    return next((step.concurrency for step in steps if not step.light), None)


def _can_join(stage: list[Step], step: Step) -> bool:
    places = {_executor_of(stage), step.on}
    if "device" in places or "loop" in places:
        return places == {"device"}
    if len(places - {None}) > 1:
        return False
    return step.light or all(other.light for other in stage) or _concurrency_of(stage) == step.concurrency
