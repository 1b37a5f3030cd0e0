"""Asks Lightning's fit loop, found on the call stack, what it does not tell a loader.

Lightning reads a batch ahead when a loader has no length, leaves an epoch without reading to its end, and
does not load the loader's state from a checkpoint saved at an epoch's end. A loader must know all that to
resume exactly. Nothing here imports Lightning or changes it.
"""

import sys
from typing import Any, NamedTuple

_MODULES = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


class Progress(NamedTuple):
    next_epoch: int | None
    """Set once the last batch of an epoch has been trained on."""
    unused: int
    """Batches that Lightning has read and not yet trained on."""
    trained: int
    """Batches trained on in this epoch."""


def _caller() -> tuple[Any, str]:
    """The fit loop that is calling, if any, and the name of its method."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"], frame.f_code.co_name
        frame = frame.f_back
    return None, ""


def progress() -> Progress | None:
    """How far training has got, if Lightning is asking for a state."""
    loop, method = _caller()
    if method != "on_save_checkpoint":
        return None
    batches = loop.epoch_loop.batch_progress
    next_epoch = loop.epoch_progress.current.ready if batches.is_last_batch else None
    return Progress(next_epoch, len(getattr(loop._data_fetcher, "batches", ())), batches.current.ready)


def trained_steps() -> int | None:
    """The number of batches trained on in all epochs, if Lightning is the caller."""
    loop, _ = _caller()
    return None if loop is None else int(loop.epoch_loop.batch_progress.total.ready)


def is_setting_epoch() -> bool:
    """Whether Lightning is calling `set_epoch`. After a resume under `max_steps`, it may be one too high."""
    return _caller()[1] == "on_advance_start"


def _setting_up(loader: Any) -> Any:
    """The fit loop, if it is making its first iterator over `loader`."""
    loop, method = _caller()
    loaders = getattr(loop._combined_loader, "flattened", ()) if method == "setup_data" else ()
    return loop if any(each is loader for each in loaders) else None


def reenters_finished_epoch(loader: Any) -> bool:
    """Whether Lightning is about to go back into a finished epoch, as it does under `max_steps`."""
    loop = _setting_up(loader)
    if loop is None or not (loop.restarting and loop.epoch_loop.batch_progress.is_last_batch):
        return False
    return bool(loop.epoch_progress.current.processed == loop.epoch_progress.current.ready)


def unloaded_state(loader: Any) -> Any:
    """The loader's state in the checkpoint that Lightning is resuming from, if Lightning did not load it."""
    if not getattr(loop := _setting_up(loader), "_loaded_from_state_dict", False):
        return None
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    states = loop._combined_loader_states_to_load
    pairs = zip(stateful, states, strict=True) if len(stateful) == len(states) else ()
    return next((state for each, state in pairs if each is loader), None)
