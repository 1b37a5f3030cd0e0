"""One sentence on what would make a run faster, from its timings."""

from typing import NamedTuple

_MOSTLY = 0.5
DATALOADER, DATALOADER_INLINE = "dataloader", "dataloader inline"
"""The places of a DataLoader's work, with workers and without. Its options have torch's names."""


class Slowest(NamedTuple):
    """The stage that takes longest, and the step in it that does."""

    step: str
    place: str
    """Where it runs, as a map stage's `on`. Empty for a stage that is no map stage."""
    width: int
    busy: float
    """The share of the run for which its workers had work."""
    cores: float
    """The CPUs that they used meanwhile, in all."""
    runs_user_code: bool
    """The step is a function of the user's. Ours release the GIL."""


def advise(slowest: Slowest | None, waited: float | None, cpus: int) -> str:
    """`waited` is the share of its time that the consumer has waited, once that is known."""
    if waited is None:
        return "Too little has been delivered to tell what limits this run."
    if slowest is None:
        return f"Your loop sets the pace, and waits for data {waited:.0%} of the time, so speed up its work."
    step, place, width, busy, cores, runs_user_code = slowest
    if place in (DATALOADER, DATALOADER_INLINE):
        return _for_dataloader(slowest, cpus)
    if busy < _MOSTLY and place == "ray":
        return (
            f"{step} has work under way in its {width} Ray actors only {busy:.0%} of the time, so check that "
            "the cluster has a free CPU for each, send less data to and fro, or raise any memory_limit."
        )
    if busy < _MOSTLY:
        return (
            f"Even the busiest stage, {step}, works only {busy:.0%} of the time, and the rest goes on "
            "handing items on, so batch earlier, or raise any memory_limit."
        )
    if not place:
        return f"{step} works on one item at a time, so move what you can out of it into a map."
    if place == "inline":
        return f"{step} runs in your own thread, because workers=0, so open the run with workers."
    if place == "device":
        return f"{step} keeps the CUDA streams busy, so send uint8, and convert it after to_device."
    if place == "loop":
        return (
            f"{step} has up to {width} calls under way, so raise its concurrency if they wait, "
            "or move it off the loop if they compute."
        )
    if place == "ray" and cores >= _MOSTLY * width:
        return f"{step} keeps its {width} Ray actors busy, so raise its concurrency, or add nodes."
    if place == "thread" and runs_user_code and width > 1 and _MOSTLY < cores < 1.2 and cpus > 1:
        return (
            f"{step} gets {cores:.1f} CPUs from {width} threads, as if held by the GIL, so try on='process'."
        )
    if place == "ray" or cores < _MOSTLY * min(width, cpus):
        return (
            f"{step} waits for {1 - cores / width:.0%} of its time, on storage, a network or a busy machine, "
            "so run more of it at once, or cache its output."
        )
    if width < cpus:
        return f"{step} computes on {width} of {cpus} CPUs, so raise workers, or its concurrency."
    return f"{step} keeps all {cpus} CPUs busy, so make it cheaper, cache its output, or add cores."


def _for_dataloader(slowest: Slowest, cpus: int) -> str:
    step, place, width, busy, cores, _ = slowest
    if place == DATALOADER_INLINE:
        return f"{step} runs in your own thread, because num_workers=0, so raise num_workers."
    if busy < _MOSTLY:
        return (
            f"The workers are busy only {busy:.0%} of the time, and the rest goes on handing batches on, "
            "so raise batch_size or prefetch_factor, or try num_workers=0."
        )
    if cores < _MOSTLY * min(width, cpus):
        return (
            f"{step} waits for {1 - cores / width:.0%} of its time, on storage, a network or a busy machine, "
            "so raise num_workers."
        )
    if width < cpus:
        return f"{step} computes on {width} of {cpus} CPUs, so raise num_workers."
    return f"{step} keeps all {cpus} CPUs busy, so make it cheaper, or add cores."
