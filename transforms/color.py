"""Random changes of colour, as in torchvision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.transforms.fields import Fields
from headrace.transforms.formulas import HUE, SATURATION
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform, form_for, is_number, is_range

Spread = float | Sequence[float] | None

# For each change: the amount that does nothing, the least and the most.
_FACTOR = (1, 0, math.inf)
_CHANGES = {"brightness": _FACTOR, "contrast": _FACTOR, "saturation": _FACTOR, "hue": (0, -0.5, 0.5)}


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Scale the brightness, contrast and saturation, and turn the hue, in a random order for each sample.

    Each is a `(low, high)`, or how far to go from no change; a hue of 0.5 is half a turn. The image is RGB or
    grey, as uint8 or as floats from 0 to 1, and keeps its dtype.
    """

    brightness: Spread = 0
    contrast: Spread = 0
    saturation: Spread = 0
    hue: Spread = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _CHANGES:
            self._range(name)

    def _range(self, name: str) -> tuple[float, float]:
        given, (centre, least, most) = getattr(self, name), _CHANGES[name]
        pair: Any = 0 if given is None else given
        if is_number(pair):
            pair = (max(centre - pair, least), centre + pair)
        if not is_range(pair, least, most):
            raise ValueError(
                f"{name} must be a number from 0 to {most}, or (low, high) with "
                f"{least} <= low <= high <= {most}, not {given!r}"
            )
        return float(pair[0]), float(pair[1])

    def edit(self, fields: Fields, draws: Draws) -> None:
        form = form_for(fields, self.field, draws)
        if form.channels not in (1, 3) or not (form.dtype == np.uint8 or form.dtype.kind == "f"):
            raise ValueError(
                "ColorJitter takes 1 or 3 channels of uint8 or floats, but the image, indexed height, width, "
                f"channel, has {form.channels} of {form.dtype}"
            )
        low, high = np.array([self._range(name) for name in _CHANGES]).T
        idle = (low == high) & (low == [centre for centre, _, _ in _CHANGES.values()])
        idle[SATURATION:] |= form.channels == 1
        changes, uniform = np.flatnonzero(~idle), draws.uniform(8).T
        orders = np.ascontiguousarray(changes[uniform[:, 4 + changes].argsort(axis=1, kind="stable")])
        amounts = low + uniform[:, :4] * (high - low)
        amounts[:, HUE] = amounts[:, HUE] % 1 * 6
        factors = amounts.astype(np.float32, order="C")

        def jitter(touches: Any, images: Any, rows: slice) -> None:
            work = images if images.dtype == np.uint8 else images.astype(np.float32, copy=False)
            if work.dtype != np.uint8 and not touches.in_range(work):
                raise ValueError(
                    f"ColorJitter takes floats from 0 to 1, but these run from {float(work.min()):.4g} to "
                    f"{float(work.max()):.4g}. Put it before Normalize, while the image is uint8"
                )
            touches.jitter(work, orders[rows], factors[rows])
            if work is not images:
                images[...] = work

        if len(changes):
            form.touch(jitter)
