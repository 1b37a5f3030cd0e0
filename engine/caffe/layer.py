"""The base of all layers, and the types that a prototxt can name."""

import builtins
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeVar, overload

from headrace.caffe.blob import Blob
from headrace.caffe.errors import LayerError, error_prefix
from headrace.caffe.parameters import Settings, build

Blobs = Sequence[Blob]
T = TypeVar("T")


class Layer:
    """The base of all layers. Override `setup`, `reshape` and `forward`, as in pycaffe.

    A Net calls `setup` and `reshape` once, and then `reshape` and `forward` in each of its forwards. It
    builds its layers with the keywords below, so a subclass's `__init__` must pass `**options` on.

    Args:
        name: The layer's name, which its errors start with.
        tops: The names of its top blobs.
        phase: "TRAIN" or "TEST".
        seed: Fixes its random draws.
        device: Where its batches go, as in `Pipeline.to_device`.
        rank: This process's number, in distributed training.
        world_size: The number of processes.
        **fields: Each of the class's `messages` as a dict, or their fields as keywords.

    Raises:
        ValueError: A parameter is unknown, missing or invalid.

    Example:
        >>> from headrace import caffe
        >>> class Ones(caffe.Layer):
        ...     def forward(self, bottom, top):
        ...         top[0].data = 1
        >>> top = [caffe.Blob(2)]
        >>> Ones().forward([], top)
        >>> top[0].data.tolist()
        [1.0, 1.0]
    """

    type: ClassVar[str] = ""
    """The layer's `type` in a prototxt."""

    messages: ClassVar[Mapping[str, builtins.type]] = {}
    """A dataclass for each parameter message, by name, added to the bases'. Each becomes an attribute."""

    def __init_subclass__(cls, *, _inherits: bool = True, **options: Any) -> None:
        """Add the bases' `messages`. `_inherits=False` is for the layers that take no `transform_param`."""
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
        with error_prefix(self._title):
            try:
                settings = build(Settings, given, name=type(self).__name__)
                self._build_messages(fields)
            except ValueError as error:
                raise LayerError(str(error)) from None
        self.phase, self.seed = settings.phase, settings.seed % 2**64
        self.rank, self.world_size = settings.rank, settings.world_size

    def _build_messages(self, fields: dict[str, Any]) -> None:
        message_of = {f.name: name for name, kind in self.messages.items() for f in dataclasses.fields(kind)}
        if unknown := fields.keys() - message_of.keys() - self.messages.keys():
            raise ValueError(
                f"it has no parameter {min(unknown)!r}. It takes {[*self.messages, *message_of]}."
            )
        for name, kind in self.messages.items():
            keywords = {field: value for field, value in fields.items() if message_of.get(field) == name}
            if keywords and fields.get(name) is not None:
                raise ValueError(f"pass {min(keywords)} inside {name}, or all of {name} as keywords.")
            setattr(self, name, build(kind, fields.get(name) or keywords, name=name))

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Check the blobs, open the data, and shape the tops.

        Args:
            bottom: The Blobs that the layer reads. A data layer has none.
            top: The Blobs that it fills.

        Raises:
            headrace.Error: The blobs or the data do not fit the layer's parameters.
            FileNotFoundError: A file that the layer reads is missing.
        """

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Shape the tops for the next forward. The arguments are those of `setup`."""

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Fill the tops. The arguments are those of `setup`."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(bottom, top)")

    def state_dict(self) -> dict[str, Any] | None:
        """The layer's position, as a dict that JSON can hold. By default None: the layer cannot resume."""
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position.

        Args:
            state: What `state_dict` returned.

        Raises:
            ValueError: The state does not fit, or the layer cannot resume.
        """
        raise self._error("it has no state that can be restored.")

    def close(self) -> None:
        """Stop any work, and finish any output."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _error(self, message: str) -> LayerError:
        return LayerError(f"{self._title}: {message}")

    def _after_setup(self, value: T | None) -> T:
        """Return an attribute that `setup` sets, or raise if it is still None."""
        if value is None:
            raise self._error("call setup(bottom, top) first.")
        return value

    def _check_blobs(self, bottom: Blobs, top: Blobs, tops: Sequence[int] | None, bottoms: int = 0) -> None:
        """`tops` lists the numbers of tops that are allowed. None allows any number but 0."""
        if len(bottom) != bottoms:
            raise self._error(f"it takes {bottoms} bottoms, not {len(bottom)}.")
        if not top if tops is None else len(top) not in tops:
            allowed = "at least 1" if tops is None else " or ".join(map(str, tops))
            raise self._error(f"it takes {allowed} tops, not {len(top)}.")

    def _per_top(self, name: str, values: tuple[T, ...], top: Blobs) -> tuple[T, ...]:
        """Repeat a field that may be given once for all the tops, or once for each."""
        if len(values) not in (0, 1, len(top)):
            raise self._error(
                f"it has {len(top)} tops, so give {name} once or {len(top)} times, not {len(values)}."
            )
        return values * len(top) if len(values) == 1 else values

    def _saved_count(self, state: Mapping[str, Any], name: str) -> int:
        if type(count := state.get(name)) is not int or count < 0:
            raise self._error(f"the state is damaged: its {name!r} is {count!r:.60}.")
        return count


LayerClass = TypeVar("LayerClass", bound=type[Layer])

TYPES: dict[str, type[Layer]] = {}


@overload
def register_layer(name: str) -> Callable[[LayerClass], LayerClass]: ...
@overload
def register_layer(name: str, kind: LayerClass) -> LayerClass: ...
def register_layer(name: str, kind: Any = None) -> Any:
    """Have every Net build a class of yours for the layers of one type.

    Args:
        name: The `type` in the prototxt.
        kind: A subclass of `Layer`. Its `messages` must list any message of its own, such as
            `ramp_param { ... }`. Without `kind`, this function is a decorator.

    Raises:
        ValueError: `name` is empty, or `kind` is not a subclass of `Layer`.

    Example:
        >>> from headrace import caffe
        >>> @caffe.register_layer("Sevens")
        ... class Sevens(caffe.Layer):
        ...     def forward(self, bottom, top):
        ...         top[0].reshape(2)
        ...         top[0].data = 7
        >>> with open("net.prototxt", "w") as file:
        ...     print('layer { type: "Sevens" top: "x" }', file=file)
        >>> with caffe.Net("net.prototxt") as net:
        ...     net.forward()["x"].tolist()
        [7.0, 7.0]
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"register_layer needs the name of a type first, not {name!r}")
    if kind is None:
        return lambda kind: register_layer(name, kind)
    if not isinstance(kind, type) or not issubclass(kind, Layer):
        raise ValueError(f"register_layer needs a subclass of Layer, not {kind!r}")
    TYPES[name], kind.type = kind, vars(kind).get("type", name)
    return kind
