"""The random generators that a user's function can draw from: the global ones, and those that it holds."""

import ctypes
import pickle
import random
import sys
import threading
import types
import weakref
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, repeat, starmap
from operator import is_not, methodcaller
from typing import Any, Self, TypeVar

import numpy as np

from headrace.dependencies import Dependencies, global_generators, is_module
from headrace.formats.errors import Error
from headrace.runtime.witness import awaits_draw, note_draw
from headrace.workers.inherited import worker_number

T = TypeVar("T")

_STEP, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
# Draws by these calls cannot be detected: they only read a generator's state, or use OpenCV's generator.
_HIDDEN_DRAWS = frozenset(
    {"getstate", "get_state", "get_rng_state", "initial_seed", "fork_rng", "randu", "randn", "randShuffle"}
)
_DRAWS = frozenset(
    {"bernoulli", "choice", "multinomial", "normal", "normal_", "shuffle", "uniform", "uniform_"}
)
_MODEL_LIBRARIES = ("kornia", "timm", "torchaudio", "torchvision", "transformers", "trl")
_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_finding_locks = threading.Lock()
_ENTROPY = random.SystemRandom().getrandbits
_TWISTER_BYTES = 625 * 4  # A Mersenne Twister's 624 words, and its position.
_copies: dict[Any, Any] = {}
_MOST_COPIES = 8  # Of recent states. A stream and its consumer keep swapping the global generators' states.


def _seed_globals(key: int) -> None:
    # `random` and NumPy are the same Mersenne Twister, but they expand these two seeds differently.
    random.seed(key)
    np.random.seed(key >> 32)
    if hasattr(torch := sys.modules.get("torch"), "default_generator"):
        torch.default_generator.manual_seed(key)  # type: ignore[union-attr]
        # In the training process, the GPU's generators are the model's.
        if worker_number() is not None and torch.cuda.is_initialized():  # type: ignore[union-attr]
            torch.cuda.manual_seed_all(key)  # type: ignore[union-attr]
    if hasattr(opencv := sys.modules.get("cv2"), "setRNGSeed"):
        opencv.setRNGSeed(key >> 33)  # type: ignore[union-attr]


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator, np.random.RandomState):
        if type(bits := generator._bit_generator) is np.random.MT19937:
            generator.seed(key >> 32)
        else:
            generator.set_state(dict(type(bits)(key).state))
    else:
        generator.manual_seed(key)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.set_state(sys.modules["torch"].from_numpy(state))


class Saved:
    """The states of some generators. As a context manager, it restores them on exit."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._states = [(each, *_marked_state(each)) for each in generators if each is not None]

    def have_moved(self) -> bool:
        return any(_mark(generator) != mark for generator, mark, _ in self._states)

    def restore(self) -> None:
        for generator, mark, state in self._states:
            if not isinstance(generator, np.random.RandomState) or _mark(generator) != mark:
                set_state(generator, state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def _mark(generator: Any) -> Any:
    """A value that is equal for equal states, and quick to compare."""
    return _marked_state(generator)[0]


def _twister_words(generator: Any) -> Any:
    """The state of a Mersenne Twister, read from its memory. Any other generator gives None."""
    if type(generator) is random.Random:
        spare = vars(generator)["gauss_next"]
        return ctypes.string_at(id(generator) + object.__basicsize__, _TWISTER_BYTES), spare
    if (
        type(generator) is np.random.RandomState
        and type(bits := generator._bit_generator) is np.random.MT19937
    ):
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES), None
    return None


def _global_marks() -> list[Any]:
    return [_twister_words(each) or _mark(each) for each in global_generators() if each is not None]


def _marked_state(generator: Any) -> tuple[Any, Any]:
    """A mark and a state. Copying a Mersenne Twister's state is slow, so an equal recent copy is reused."""
    if (words := _twister_words(generator)) is None:
        state = state_of(generator)
        return state.tobytes() if isinstance(state, np.ndarray) else pickle.dumps(state), state
    if (state := _copies.get((generator, words))) is None:
        if len(_copies) >= _MOST_COPIES:
            _copies.clear()
        if isinstance(state := state_of(generator), dict):
            state["state"]["key"] = state["state"]["key"].tolist()  # NumPy loads a list many times faster.
        _copies[generator, words] = state
    if isinstance(state, dict) and state["has_gauss"]:  # Using the cached Gaussian changes no word.
        state = state_of(generator)
        return (words, state["has_gauss"]), state
    return (words, 0), state


@contextmanager
def no_entropy() -> Iterator[None]:
    """Inside this, a NumPy generator that is made with no seed takes its seed from `random`."""
    module: Any = np.random.bit_generator
    module.randbits = random.getrandbits
    try:
        yield
    finally:
        module.randbits = _ENTROPY


class _LazySlots:
    """The places where code may keep what it makes on first use. Checking them is quicker than a search."""

    def __init__(self, found: Dependencies) -> None:
        self._namespaces, self._caches = found.namespaces, found.caches
        self._globals = [
            (vars(sys.modules[module]), name)
            for (module, name), value in found.globals.items()
            if (name in found.stored or type(value) in (dict, list)) and is_module(sys.modules.get(module))
        ]
        self._note(self._values())

    def _values(self) -> list[Any]:
        attributes = chain.from_iterable(map(methodcaller("values"), self._namespaces))
        values = [*attributes, *starmap(dict.get, self._globals)]
        return list(compress(values, map(is_not, values, repeat(None))))

    def _note(self, values: list[Any]) -> None:
        self._known = values
        self._empty = [value for value in values if type(value) in (dict, list) and not value]
        self._caches = [cache for cache in self._caches if not cache.cache_info().currsize]

    def filled(self) -> list[Any]:
        """The values that have been stored since the last call."""
        new = [*filter(None, self._empty), *(cache for cache in self._caches if cache.cache_info().currsize)]
        if len(values := self._values()) > len(self._known):
            known = set(map(id, self._known))
            new += [value for value in values if id(value) not in known]
        if new or len(values) > len(self._known):
            self._note(values)
        return new


def _salts(found: Dependencies) -> list[int]:
    """Each generator's salt comes from its name, so that making another does not change its draws."""
    if not found.generators:
        return []
    names = {id(value): name for each in found.namespaces for name, value in list(each.items())}
    names |= {id(value): name for (_, name), value in found.globals.items()}
    salts, seen = [], Counter[str]()
    for name in (names.get(id(generator), "") for generator in found.generators):
        seen[name] += 1
        salts.append(zlib.crc32(f"{name} {seen[name]}".encode()))
    return salts


class Seeder:
    """Seeds the global generators, and those that `code` holds. An unpickled copy searches for them again."""

    def __init__(self, code: Any) -> None:
        self._code = code
        self._held: list[Any] | None = None
        self._salts: list[int] = []
        self._draws = False  # The code is known to need seeding.
        self._hides_draws = False
        self._watched: list[Any] = []  # The marks of the global generators, while a witness waits for a draw.
        self.is_new = True
        """The code has yet to run here, and may import torch or make a generator when it does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, (None,), {"_code": self._code}

    @property
    def held(self) -> list[Any]:
        return self.look() if self._held is None else self._held

    def look(self) -> list[Any]:
        found = Dependencies(self._code)
        self._held, self._hides_draws = found.generators, not _HIDDEN_DRAWS.isdisjoint(found.mentions)
        self._draws |= self._hides_draws
        self._salts, self._lazy_slots = _salts(found), _LazySlots(found)
        return self._held

    def seed(self, key: int) -> None:
        self.report_draws()
        _seed_globals(key)
        self.seed_held(key)
        self.watch_draws()

    def seed_held(self, key: int) -> None:
        for generator, salt in zip(self.held, self._salts, strict=False):
            _seed(generator, (key + salt + 1) * _STEP & _MASK)
            note_draw()

    def watch_draws(self) -> None:
        if awaits_draw():
            self._watched = _global_marks()

    def report_draws(self) -> None:
        """Tell the witnesses if a global generator was drawn from since `watch_draws`."""
        if marks := self._watched:
            self._watched = []
            if self._hides_draws or marks != _global_marks()[: len(marks)]:  # Torch may be new.
                note_draw()

    def saved(self) -> Saved:
        return Saved([*global_generators(), *self.held])

    def run(self, work: Callable[[bool], T], *, quick: bool, repeatable: bool) -> T:
        """Call `work(seeded)`. If it is `repeatable` and drew from an unseeded generator, call it again.

        Seeding costs more than `quick` work does, so quick work is first tried without seeding.
        """
        saved, moved = self.saved(), True
        had_torch, seeded = "torch" in sys.modules, self._draws or not (quick and repeatable)
        try:
            with no_entropy():
                result = work(seeded)
            moved = seeded or saved.have_moved()
        finally:
            self.report_draws()
            if moved:
                saved.restore()
        if (found_more := self._found_more()) and not repeatable:
            raise Error(
                "a function made a random generator in mid-run, too late to be seeded for that sample. "
                "Make it beforehand, as in __init__, or pass rng=True to map"
            )
        missed = found_more or had_torch != ("torch" in sys.modules)
        if not repeatable or not (missed or (moved and not seeded)):
            return result
        self._draws = True
        with self.saved(), no_entropy():
            try:
                return work(True)
            finally:
                self.report_draws()

    def _found_more(self) -> bool:
        """Look again for generators that the code made on first use."""
        if not (self.is_new or ((new := self._lazy_slots.filled()) and Dependencies(new).generators)):
            return False
        self.is_new = False
        return len(self.held) < len(self.look())

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lock the held generators, which threads share, and restore their states on exit."""
        with _finding_locks:
            locks = [_locks.setdefault(each, threading.RLock()) for each in sorted(map(id, self.held))]
        with ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            yield stack.enter_context(Saved(self.held))  # type: ignore[misc]

    @types.coroutine
    def seeding(self, call: Awaitable[T], key: int) -> Generator[Any, Any, T]:
        """Await `call` with its own states of the held generators, swapped in each time it resumes."""
        steps = call.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        ours: Saved | None = None
        while True:
            with self.turn():
                ours.restore() if ours else self.seed_held(key)
                try:
                    waiting_for = resume(value)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                ours = Saved(self.held)
            try:
                resume, value = steps.send, (yield waiting_for)
            except BaseException as error:
                resume, value = steps.throw, error


def may_draw(function: Any) -> bool:
    """Whether the function's code mentions random numbers, or it holds an object of a model library."""
    found = Dependencies(function)
    return any("rand" in name.lower() or name in _DRAWS for name in found.mentions) or any(
        str(kind.__module__).startswith(_MODEL_LIBRARIES) for kind in found.kinds
    )


def reseeder() -> Callable[[int], np.random.Generator]:
    """A function from a key to a Generator. It reuses one Generator, which is ten times faster."""
    bits = np.random.Philox(0)
    generator, state = np.random.Generator(bits), bits.state

    def reseed(key: int) -> np.random.Generator:
        state["state"]["key"][0] = key
        bits.state = state
        return generator

    return reseed
