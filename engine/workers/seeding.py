"""The random generators that a user's function can draw from."""

import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def _torch() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(key: int) -> None:
    # `random` and NumPy are the same Mersenne Twister, but they expand these two seeds differently.
    random.seed(key)
    np.random.seed(key >> 32)
    if (torch := _torch()) is not None:
        torch.manual_seed(key)


class SavedGlobals:
    """The global generators of `random`, NumPy and torch, as they were. Leaving it puts them back."""

    def __init__(self) -> None:
        torch = _torch()
        self._random, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = None if torch is None else torch.get_state()

    def torch_came_later(self) -> bool:
        return self._torch is None and _torch() is not None

    def have_moved(self) -> bool:
        now = SavedGlobals()
        return (
            now._random != self._random
            or pickle.dumps(now._numpy) != pickle.dumps(self._numpy)
            or (self._torch is not None and not self._torch.equal(now._torch))
        )

    def __enter__(self) -> "SavedGlobals":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        random.setstate(self._random)
        np.random.set_state(self._numpy)
        if self._torch is not None:
            _torch().set_state(self._torch)


def reseeder() -> Callable[[int], np.random.Generator]:
    """A function from a key to a Generator. It resets the same one, at a tenth of the cost of making one."""
    bits = np.random.Philox(0)
    generator, state = np.random.Generator(bits), bits.state

    def reseed(key: int) -> np.random.Generator:
        state["state"]["key"][0] = key
        bits.state = state
        return generator

    return reseed
