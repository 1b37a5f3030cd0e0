"""Which steps share a map stage, and where and how wide it runs."""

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
_DEVICE_WIDTH = 2  # Streams: one copies while the other's thread is in Python. More only queue for the GIL.
_MOST_DECODERS = 8  # On threads. Any more queue for the GIL, and are better off as processes.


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
    split_for_ray(steps, workers, source)
    spread_decoders(steps, workers)
    groups: list[list[Step]] = []
    for step in steps:
        if groups and _can_join(groups[-1], step) and (join or step.on == "device"):
            groups[-1].append(step)
        else:
            groups.append([step])
    return [_placed(group, source, workers) for group in groups]


def _placed(steps: list[Step], source: Any, workers: int) -> Placed:
    on, width = place(steps, workers)
    for at, step in enumerate(steps):
        step.outlives_job |= any(later.runs_user_code for later in steps[at + 1 :])
    fills = isinstance(steps[-1], Pack) and not any(step.drops_rows for step in steps)
    if fills and len(steps) > 1 and isinstance(pack := steps[-1], Pack):
        steps[-2].fills_batch = True
        pack.adopts = isinstance(steps[-2], Parse) and steps[-2].fresh_columns
    reads = any(isinstance(step, Read | Parse) for step in steps)
    return Placed(steps, on, width, limits_of(steps, on), fills, source if reads else None)


def place(steps: list[Step], workers: int) -> tuple[str, int]:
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
    """Whether a map stage finds its own width. A user's code may rely on the usual one, so it has to ask."""
    asked = _concurrency_of(steps)
    return asked == AUTO or (by_default and asked is None and not any(step.runs_user_code for step in steps))


def share_of_cluster() -> int:
    """This rank's share of Ray's CPUs. The first rank to ask would otherwise leave none for the rest."""
    return max(cluster_cpus() // world().size, 1)


def split_for_ray(steps: list[Step], workers: int, source: object) -> None:
    """A source stays on this machine unless it was given on="ray". Built-ins go with the next step on Ray."""
    if not workers:
        return
    following: Step | None = None  # The nearest later step that has a place.
    for step in reversed(steps):
        if following is not None and following.on == "ray":
            if step.on is None and isinstance(step, Read | Parse | Gather) and not isinstance(source, range):
                step.on = "thread"
            elif step.on in (None, "ray") and (not isinstance(step, Call) or isinstance(step, GetItem)):
                step.on, step.concurrency = "ray", step.concurrency or following.concurrency
        following = step if step.on else following


def limits_of(steps: list[Step], on: str) -> ChunkLimits:
    if on == "ray" or any(isinstance(step, SourceStep) and step.remote for step in steps):
        return REMOTE
    fuses = on != "device" and any(isinstance(step, Fused) for step in steps)
    # Large chunks would reach into more windows of blocks than stay inflated.
    quick = not any(
        step.runs_user_code or (isinstance(step, SourceStep) and step.by_blocks) for step in steps
    )
    return BULK if fuses or (quick and any(isinstance(step, Parse | Collate) for step in steps)) else USUAL


def spread_decoders(steps: list[Step], workers: int) -> None:
    """Decoding is long enough to repay starting processes, and with our own sources it is sure to pickle."""
    ours = steps and isinstance(steps[0], Read) and not steps[0].runs_user_code
    if ours and workers > _MOST_DECODERS and _executor_of(steps[1:]) in (None, "device"):
        for step in (step for step in steps if isinstance(step, Fused) and step.on is None):
            if any(transform.decodes_files for transform, _ in step.transforms):
                step.on = "process"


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
