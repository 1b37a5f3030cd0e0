"""The base of all layers, and the types that a prototxt can name."""

import builtins
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError, naming
from headrace.caffe.parameters import Phase, Unsigned, build

Blobs = Sequence[Blob]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a layer is told of its net."""

    phase: Phase = Phase.TRAIN
    seed: int = 0
    rank: Unsigned = 0
    world_size: Unsigned = 1

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size, but they are {self.rank} and {self.world_size}")


class Layer:
    """Override `setup`, `reshape` and `forward`, as in pycaffe. Each gets two lists of Blobs.

    A Net calls `setup` and `reshape` once, and then `reshape` and `forward` for each of its forwards.
    `tops` are the names of its tops. Other keywords are the layer's `messages`, as dicts, or their fields.
    A Net builds its layers with these keywords, so an `__init__` of yours must pass `**options` on.
    """

    type: ClassVar[str] = ""
    """What a prototxt calls it."""

    messages: ClassVar[Mapping[str, builtins.type]] = {}
    """A dataclass for each of its parameter messages, by name, besides its bases'. Each is an attribute."""

    def __init_subclass__(cls, *, _inherits: bool = True, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__bases__ if _inherits else ():
            if issubclass(base, Layer):
                cls.messages = {**base.messages, **cls.messages}

    def __init__(
        self,
        *,
        name: str = "",
        tops: Sequence[str] = (),
        phase: Any = "TRAIN",
        seed: int = 0,
        device: Any = "cpu",
        rank: int = 0,
        world_size: int = 1,
        **fields: Any,
    ) -> None:
        self.name, self.device = name, device
        self.tops = (tops,) if isinstance(tops, str) else tuple(tops)
        self._title = f"layer {name or self.type or type(self).__name__!r}"
        given = {"phase": phase, "seed": seed, "rank": rank, "world_size": world_size}
        with naming(self._title):
            try:
                setting = build(Setting, given, name=type(self).__name__)
                self._build_messages(fields)
            except ValueError as error:
                raise LayerError(str(error)) from None
        self.phase, self.seed = setting.phase, setting.seed % 2**64
        self.rank, self.world_size = setting.rank, setting.world_size

    def _build_messages(self, fields: dict[str, Any]) -> None:
        owners = {f.name: name for name, kind in self.messages.items() for f in dataclasses.fields(kind)}
        if unknown := fields.keys() - owners.keys() - self.messages.keys():
            raise ValueError(f"it has no parameter {min(unknown)!r}. It takes {[*self.messages, *owners]}.")
        for name, kind in self.messages.items():
            loose = {field: value for field, value in fields.items() if owners.get(field) == name}
            if loose and fields.get(name) is not None:
                raise ValueError(f"pass {min(loose)} inside {name}, or all of {name} as keywords.")
            setattr(self, name, build(kind, fields.get(name) or loose, name=name))

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Check the blobs, open what is needed, and shape the tops."""

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Shape the tops for the next forward."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Fill the tops."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(bottom, top)")

    def state_dict(self) -> dict[str, Any] | None:
        """Where the layer stands, fit for JSON. None, the default, says that it cannot be restored."""
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` gave."""
        raise self._error("it has no state that can be restored.")

    def close(self) -> None:
        """Stop any work, and finish any output."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _error(self, message: str) -> LayerError:
        return LayerError(f"{self._title}: {message}")

    def _from_setup(self, value: T | None) -> T:
        if value is None:
            raise self._error("call setup(bottom, top) first.")
        return value

    def _check_blobs(self, bottom: Blobs, top: Blobs, tops: Sequence[int] | None, bottoms: int = 0) -> None:
        """`tops` are the counts allowed. None is any but 0."""
        if len(bottom) != bottoms:
            raise self._error(f"it takes {bottoms} bottoms, not {len(bottom)}.")
        if not top if tops is None else len(top) not in tops:
            allowed = "at least 1" if tops is None else " or ".join(map(str, tops))
            raise self._error(f"it takes {allowed} tops, not {len(top)}.")

    def _per_top(self, name: str, values: tuple[T, ...], top: Blobs) -> tuple[T, ...]:
        if len(values) not in (0, 1, len(top)):
            raise self._error(
                f"it has {len(top)} tops, so give {name} once or {len(top)} times, not {len(values)}."
            )
        return values * len(top) if len(values) == 1 else values

    def _count_in(self, state: Mapping[str, Any], name: str) -> int:
        if type(count := state.get(name)) is not int or count < 0:
            raise self._error(f"the state is damaged: its {name!r} is {count!r:.60}.")
        return count


def title_of(layer: Layer) -> str:
    """What messages call it."""
    return layer._title


LayerClass = TypeVar("LayerClass", bound=type[Layer])

TYPES: dict[str, type[Layer]] = {}


@overload
def register_layer(name: str) -> Callable[[LayerClass], LayerClass]: ...
@overload
def register_layer(name: str, kind: LayerClass) -> LayerClass: ...
def register_layer(name: str, kind: Any = None) -> Any:
    """Have a Net build the class `kind` for layers of `type: name`. Without `kind`, this is a decorator.

    A message of your own in such a layer, as in `ramp_param { ... }`, must be in the class's `messages`.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"register_layer needs the name of a type first, not {name!r}")
    if kind is None:
        return lambda kind: register_layer(name, kind)
    if not isinstance(kind, type) or not issubclass(kind, Layer):
        raise ValueError(f"register_layer needs a subclass of Layer, not {kind!r}")
    TYPES[name], kind.type = kind, vars(kind).get("type", name)
    return kind
