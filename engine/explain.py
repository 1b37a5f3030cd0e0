"""The plan that a recipe compiles to, in words."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from headrace.memory.arena import Arena
from headrace.memory.devices import Transfers, current_index, open_device
from headrace.ops.delivery import device_of
from headrace.ops.ranks import agreeing_group, with_agreement
from headrace.plan.planner import compile_recipe
from headrace.plan.recipe import Recipe
from headrace.runtime.dispatch import MapStage
from headrace.runtime.epochs import Output, Position
from headrace.runtime.graph import Stage
from headrace.stages.lister import Lister
from headrace.stages.transformer import Fused
from headrace.workers.ray import attached

_PLACES = {
    "process": "in processes, {} at once",
    "ray": "in Ray actors, {} at once",
    "thread": "on threads, {} at once",
    "loop": "on the loop, {} at once",
    "device": "on CUDA streams, {} at once",
    "inline": "in the consumer's thread",
}


def plan_text(recipe: Recipe, workers: int) -> str:
    name = device_of(recipe)
    with ExitStack() as resources:
        transfers = None
        if name != "cpu" and (device := open_device(name, current_index())):
            transfers = Transfers(device, resources.enter_context(closing(Arena())))
            resources.callback(transfers.close)
        whole = recipe
        with suppress(ValueError):  # A run would be refused here, but its plan can still be shown.
            whole = recipe if agreeing_group(recipe) is None else with_agreement(recipe, Output(Position(0)))
        plan = compile_recipe(whole, workers, True, transfers)
        for closer in reversed(plan.closers):
            closer()
    lines = [str(recipe), ""]
    for number, stage in enumerate(plan.all_stages, 1):
        first, *rest = _stage_lines(stage)
        lines += [f"{number:>2}. {first}", *(f"      {line}" for line in rest)]
    return "\n".join([*lines, "", f"Resume: {recipe.resuming()}."])


def _stage_lines(stage: Stage) -> Iterator[str]:
    if isinstance(stage, MapStage):
        unknown = stage.on == "ray" and not attached() and not any(step.concurrency for step in stage.steps)
        yield _PLACES[stage.on].format("one for each CPU" if unknown else stage.tuner.width) + ":"
        for step in stage.steps:
            fused = isinstance(step, Fused) and len(step.transforms) > 1
            moved = step.moved if isinstance(step, Fused) else 0
            notes = [
                *["fused"] * fused,
                *[f"the last {moved} moved before the batch"] * bool(moved),
                *["writes into the batch"] * step.fills_batch,
            ]
            yield step.name + (f" [{'; '.join(notes)}]" if notes else "")
    elif isinstance(stage, Lister):
        folded = " -> ".join(stage.order.steps) or "the source's own"
        yield f"lister: computes the order ({folded}){', indexing as it goes' if stage.frontier else ''}"
    else:
        yield stage.summary or f"{stage.meter.works[0].name}: on the loop"
