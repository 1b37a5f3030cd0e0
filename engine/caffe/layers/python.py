"""`type: "Python"`: a class of the user's, which the prototxt names."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.caffe.layer import Blobs, Layer, register_layer


@dataclass(frozen=True)
class PythonParameter:
    module: str
    layer: str
    param_str: str = ""
    share_in_parallel: bool = False


@register_layer("Python")
class PythonLayer(Layer):
    """Imports `module`, and hands every call to an `instance` of its class `layer`.

    As in pycaffe, that has `param_str` and `phase` by the time of its `setup`.
    """

    messages = {"python_param": PythonParameter}  # noqa: RUF012
    python_param: PythonParameter
    instance: Any = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Import the class, make `instance`, and set it up."""
        param = self.python_param
        try:
            module = importlib.import_module(param.module)
        except (ImportError, ValueError) as error:
            pycaffe = getattr(error, "name", None) == "caffe"
            remedy = "Write `from headrace import caffe` in it." if pycaffe else "Is it on PYTHONPATH?"
            raise self._error(f"the module {param.module!r} cannot be imported: {error}. {remedy}") from error
        if not isinstance(kind := getattr(module, param.layer, None), type):
            raise self._error(f"the module {param.module!r} has no class {param.layer!r}.")
        names = "name", "tops", "phase", "seed", "device", "rank", "world_size"
        self.instance = kind(**{n: getattr(self, n) for n in names}) if issubclass(kind, Layer) else kind()
        self.instance.param_str, self.instance.phase = param.param_str, self.phase
        self.instance.setup(bottom, top)

    def reshape(self, bottom: Blobs, top: Blobs) -> None:
        """Have `instance` shape the tops."""
        self._from_setup(self.instance).reshape(bottom, top)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Have `instance` fill the tops."""
        self._from_setup(self.instance).forward(bottom, top)

    def state_dict(self) -> dict[str, Any] | None:
        """The state of `instance`, or None if it has no `state_dict`."""
        return self.instance.state_dict() if hasattr(self.instance, "state_dict") else None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give `instance` its state back."""
        self._from_setup(self.instance).load_state_dict(state)

    def close(self) -> None:
        """Close `instance`, if it has a `close`."""
        if hasattr(self.instance, "close"):
            self.instance.close()
