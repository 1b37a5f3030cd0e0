"""Finding the device that a user names."""

import logging
import re
import sys
from typing import Any

from headrace.formats.errors import Error
from headrace.memory.device import Device

_log = logging.getLogger("headrace")


def device_name(device: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := str(device)):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or such as 'cuda:1', not {device!r}")
    return name


def current_index() -> int:
    """The calling thread's CUDA device. Only a library that is already loaded can have chosen one."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    try:
        return 0 if cupy is None else int(cupy.cuda.runtime.getDevice())
    except RuntimeError:
        return 0  # `open_device` says what is wrong.


def open_device(name: str, current: int, asker: str | None = None) -> Device | None:
    """None is the CPU. `asker` is what wants the device, for messages."""
    asker = asker or f"to_device({name!r})"
    if name == "cpu":
        return None
    try:
        from headrace.memory.cuda import Cuda

        return Cuda(int(name.partition(":")[2] or current))
    except ImportError as error:
        cause, reason = (
            error,
            f"CuPy cannot be imported ({error}). Install headrace[cuda12] or headrace[cuda13]",
        )
    except RuntimeError as error:
        cause, reason = error, f"CUDA has no working GPU or driver here ({error})"  # type: ignore[assignment]
    if name != "auto":
        raise Error(f"{asker} needs a GPU, but {reason}.") from cause
    _log.info("%s stays on the CPU: %s.", asker, reason)
    return None
