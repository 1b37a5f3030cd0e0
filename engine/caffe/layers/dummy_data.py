"""`type: "DummyData"`: blobs that fillers fill."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.caffe.fillers import FillerParameter, check_shape, fill
from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.layers.input import BlobShape
from headrace.caffe.parameters import Unsigned
from headrace.caffe.shape import LEGACY
from headrace.caffe.storage import swap_in


@dataclass(frozen=True)
class DummyDataParameter:
    data_filler: tuple[FillerParameter, ...] = ()
    shape: tuple[BlobShape, ...] = ()
    num: tuple[Unsigned, ...] = ()
    channels: tuple[Unsigned, ...] = ()
    height: tuple[Unsigned, ...] = ()
    width: tuple[Unsigned, ...] = ()

    def __post_init__(self) -> None:
        legacy = [name for name in LEGACY if getattr(self, name)]
        if len(legacy) != (0 if self.shape else 4):
            given = ["shape", *legacy] if self.shape else legacy
            raise ValueError(f"it needs either shape or all of num, channels, height and width, not {given}.")


@register_layer("DummyData")
class DummyDataLayer(Layer):
    """It takes `shape` and `data_filler`: one for all the tops, or one for each. With no filler, zeros.

    As in Caffe, a constant is filled in once, and the others at each forward.
    """

    messages = {"dummy_data_param": DummyDataParameter}  # noqa: RUF012
    dummy_data_param: DummyDataParameter
    _fillers: tuple[FillerParameter, ...] | None = None
    _forwards = 0

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Shape the tops, and fill those that are constant."""
        self._check_blobs(bottom, top, tops=None)
        param = self.dummy_data_param
        self._fillers = self._per_top("data_filler", param.data_filler or (FillerParameter(),), top)
        shapes = [shape.dim for shape in self._per_top("shape", param.shape, top)] or zip(
            *(self._per_top(name, getattr(param, name), top) for name in LEGACY), strict=True
        )
        for blob, shape, filler in zip(top, shapes, self._fillers, strict=True):
            try:
                blob.reshape(shape)
                check_shape(filler, shape)
            except ValueError as error:
                raise self._error(str(error)) from None
        self._fill(top, constants=True)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Draw the tops that are not constant anew."""
        self._fill(top, constants=False)
        self._forwards += 1

    def _fill(self, top: Blobs, *, constants: bool) -> None:
        rng = np.random.default_rng([self.seed, self.rank, self._forwards])
        for blob, filler in zip(top, self._from_setup(self._fillers), strict=True):
            if (filler.type == "constant") == constants:
                fill(filler, values := np.empty(blob.shape, blob.dtype), rng)
                swap_in(blob, values)

    def state_dict(self) -> dict[str, Any]:
        """The count of forwards, which fixes the next draws."""
        return {"forwards": self._forwards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with the draws that follow what `state_dict` gave."""
        self._forwards = self._count_in(state, "forwards")
