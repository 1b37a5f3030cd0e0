"""Rotating, shearing, scaling and shifting images, and masks and boxes with them, as torchvision does.

A matrix is 3 by 3, and maps a point (x, y, 1) to its new place. Pixels' edges are at whole numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.formats.columns import Ints
from headrace.transforms.fused import FusedParams, check_sizes, convert
from headrace.transforms.joint import Fill, Geometry, JointFields, PixelField, Rows, filter_name
from headrace.transforms.kernels.pixels import BICUBIC, BILINEAR, FILTERS, NEAREST, Floats
from headrace.transforms.random import Draws
from headrace.transforms.transform import is_number, is_range, items_of

Degrees = float | Sequence[float]


def matrices_of(
    centres: Floats, angles: ArrayLike, shifts: Any = 0, scales: Any = 1, shears: Any = 0
) -> Floats:
    """Shear, scale and turn clockwise about each centre, and then shift. Pairs are (x, y), angles degrees."""
    angle, (x_shear, y_shear) = np.radians(angles), np.radians(np.broadcast_to(shears, centres.shape)).T
    a, c = np.cos(angle - y_shear) / np.cos(y_shear), np.sin(angle - y_shear) / np.cos(y_shear)
    b, d = -a * np.tan(x_shear) - np.sin(angle), np.cos(angle) - c * np.tan(x_shear)
    matrices = np.zeros((len(centres), 3, 3))
    matrices[:, :2, :2], matrices[:, 2, 2] = (np.array([[a, b], [c, d]]) * scales).transpose(2, 0, 1), 1
    matrices[:, :2, 2] = centres + shifts - (matrices[:, :2, :2] * centres[:, None]).sum(axis=2)
    return matrices


def inverses_of(matrices: Floats) -> Floats:
    """The inverses, for pixels' centres at whole numbers. LAPACK's last bit varies with the processor."""
    (a, b, x), (c, d, y) = matrices[:, :2].transpose(1, 2, 0)
    a, b, c, d = np.array([d, -b, -c, a]) / (a * d - b * c)
    x, y = 0.5 - x, 0.5 - y
    return np.array([[a, b, a * x + b * y - 0.5], [c, d, c * x + d * y - 0.5]]).transpose(2, 0, 1).copy()


def warped(
    image: NDArray[Any], inverse: Floats, size: Sequence[int], fill: NDArray[Any] | None, radius: int
) -> NDArray[Any]:
    """A new image, resampled with a filter of `FILTERS`. `fill` has the image's dtype, and None is black."""
    dtype = image.dtype
    outside = np.zeros(image.shape[2], dtype) if fill is None else np.ascontiguousarray(fill)
    if dtype in (np.uint8, np.float32):
        source = image
    elif radius == NEAREST:  # Copy the values as words, because float32 cannot hold them all exactly.
        word = np.uint8 if dtype.itemsize == 1 else np.uint16
        moved = _warp_affine(
            np.ascontiguousarray(image).view(word), inverse, size, outside.view(word), radius
        )
        return moved.view(dtype)
    else:
        source = image.astype(np.float32)
    result = _warp_affine(source, inverse, size, outside, radius)
    if radius == BILINEAR and fill is not None:
        _fade_rim(result, image.shape[:2], inverse, outside)
    return result if result.dtype == dtype else convert(np, result, dtype)


def _warp_affine(
    image: NDArray[Any], inverse: Floats, size: Sequence[int], outside: NDArray[Any], radius: int
) -> NDArray[Any]:
    """`cv2.warpAffine` for any number of channels. OpenCV's exact kernels take only 1, 3 or 4."""
    import cv2

    if (channels := image.shape[2]) not in (1, 3, 4):
        cuts = range(4, channels, 4) if channels > 4 else [1]
        groups = zip(np.split(image, cuts, axis=2), np.split(outside, cuts), strict=True)
        return np.dstack([_warp_affine(group, inverse, size, fill, radius) for group, fill in groups])
    flags = {NEAREST: cv2.INTER_NEAREST, BILINEAR: cv2.INTER_LINEAR, BICUBIC: cv2.INTER_CUBIC}[radius]
    moved = cv2.warpAffine(
        np.require(image, requirements=["C", "A"]),
        inverse,
        size[::-1],
        flags=flags | cv2.WARP_INVERSE_MAP,
        borderValue=outside.astype(float).tolist(),
    )
    return moved.reshape(*size, channels)


def _fade_rim(image: NDArray[Any], source_size: Sequence[int], inverse: Floats, fill: NDArray[Any]) -> None:
    """Blend again with `fill` the pixels that are partly outside the source, as torchvision does."""
    white = 255 if image.dtype == np.uint8 else 1
    whole = np.full((*source_size, 1), white, image.dtype)
    inside = _warp_affine(whole, inverse, image.shape[:2], np.zeros(1), BILINEAR).ravel()
    rim, pixels = np.flatnonzero((inside > 0) & (inside < white)), image.reshape(len(inside), -1)
    shares = inside[rim, None] / np.float32(white)
    faded = pixels.take(rim, axis=0) * shares + fill.astype(np.float32) * np.square(1 - shares)
    pixels[rim] = np.rint(faded) if image.dtype == np.uint8 else faded


def move_boxes(images: JointFields, matrices: Floats) -> None:
    """Replace each box with the bounds of its four moved corners. A box with no area gains none."""

    def move(corners: Any, rows: Rows) -> Any:
        maps = matrices[rows, None, None, :2]
        x, y = corners[:, :, [0, 1, 1, 0], :1], corners[:, :, [0, 0, 1, 1], 1:]
        points = x * maps[..., 0] + y * maps[..., 1] + maps[..., 2]
        # A box that has left the image is a line on its edge. Slanted, the line's bounds would have an area.
        is_line = (corners[:, :, 0] == corners[:, :, 1]).any(axis=2)[..., None, None]
        is_slanted = (maps[..., 0, 1:2] != 0) | (maps[..., 1, :1] != 0)
        return np.where(is_line & is_slanted, points[:, :, :1], points)

    images.move_boxes(move)


@dataclass(frozen=True)
class Warping(Geometry):
    """A transform that resamples on a slanted grid. A subclass declares `interpolation` and `fill`."""

    interpolation = "nearest"
    needs_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["interpolation"] = filter_name(self.interpolation)

    def _radius(self, field: PixelField) -> int:
        return NEAREST if field.is_mask else FILTERS[self.interpolation]

    def _warp(self, images: JointFields, matrices: Floats, sizes: Ints) -> None:
        check_sizes(sizes)
        inverses = inverses_of(matrices)

        def warp(params: FusedParams, rows: Rows, field: PixelField) -> None:
            fill, radius = field.fill_for(params), self._radius(field)
            maps, shapes = inverses[rows], sizes[rows].tolist()
            params.replace_each(
                lambda image, row: warped(image, maps[row], shapes[row], fill, radius), sizes[rows]
            )

        images.move_pixels(warp)
        move_boxes(images, matrices)


def _angles(name: str, given: Any, counts: tuple[int, ...] = (2,)) -> tuple[float, ...]:
    """One or two ranges, from their bounds or from the greatest angle in either direction."""
    bounds = (-given, given) if is_number(given) else items_of(given)
    ranges = [bounds[start : start + 2] for start in range(0, len(bounds), 2)]
    if len(bounds) not in counts or not all(is_range(pair, -np.inf) for pair in ranges):
        several = ", or two such ranges in a row" * (4 in counts)
        raise ValueError(f"{name} must be a number, at least 0, or (low, high){several}, not {given!r}")
    return bounds


def _between(bounds: Any, uniform: Floats) -> Floats:
    return np.asarray(bounds[0] + uniform * (bounds[1] - bounds[0]))


def _check_centre(centre: Any) -> None:
    if centre is not None and not (len(items_of(centre)) == 2 and all(map(is_number, items_of(centre)))):
        raise ValueError(f"center must be (x, y) in pixels, not {centre!r}")


def _centres(centre: Any, sizes: Ints) -> Floats:
    return sizes[:, ::-1] / 2 if centre is None else np.full(sizes.shape, centre, float)


@dataclass(frozen=True)
class RandomAffine(Warping, pure=True):
    """Shear, scale, turn and shift an image at random. It keeps its size and its dtype.

    Args:
        degrees: The range of a clockwise angle: `(low, high)`, or a number `d` for `(-d, d)`.
        translate: The greatest shift across and down, as shares of the width and the height.
        scale: The range of a factor.
        shear: The range of a shear along x, as `degrees`. Four numbers are the ranges along x and along y.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or torchvision's `InterpolationMode`.
        fill: The value outside the image: a number, one for each channel, or a dict of those by field.
        center: The fixed point, as `(x, y)` from the top left corner. The default is the image's centre.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: An argument is out of range, or `fill` does not fit a field.

    Example:
        >>> T.RandomAffine((90, 90))(np.array([[1, 2], [3, 4]], "u1")).tolist()
        [[3, 1], [4, 2]]
    """

    degrees: Degrees
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Degrees | None = None
    interpolation: str = "nearest"
    fill: Fill = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _angles("degrees", self.degrees)
        _check_centre(self.center)
        if max(map(abs, self._shears)) >= 90:
            raise ValueError(f"shear must be between -90 and 90 degrees, not {self.shear!r}")
        shares = (0, 0) if self.translate is None else items_of(self.translate)
        if len(shares) != 2 or not all(is_number(share) and 0 <= share <= 1 for share in shares):
            raise ValueError(f"translate must be two numbers from 0 to 1, not {self.translate!r}")
        if self.scale is not None and not (is_range(self.scale, 0) and self.scale[0]):
            raise ValueError(f"scale must be (low, high) with 0 < low <= high, not {self.scale!r}")

    @property
    def _shears(self) -> tuple[float, ...]:
        return (*_angles("shear", 0 if self.shear is None else self.shear, (2, 4)), 0, 0)[:4]

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes, uniform = images.sizes, draws.uniform(6)
        angles = _between(_angles("degrees", self.degrees), uniform[0])
        shifts = np.rint((2 * uniform[1:3].T - 1) * sizes[:, ::-1] * (items_of(self.translate) or 0))
        scales = _between(items_of(self.scale) or (1, 1), uniform[3])
        shears = _between(np.reshape(self._shears, (2, 2)).T, uniform[4:].T)
        self._warp(images, matrices_of(_centres(self.center, sizes), angles, shifts, scales, shears), sizes)


@dataclass(frozen=True)
class RandomRotation(Warping, pure=True):
    """Turn an image by a random angle. It keeps its dtype.

    Args:
        degrees: The range of an anticlockwise angle: `(low, high)`, or a number `d` for `(-d, d)`.
        interpolation: `"nearest"`, `"bilinear"` or `"bicubic"`, or torchvision's `InterpolationMode`.
        expand: Whether to enlarge the result so that it holds an image that is turned about its centre.
        center: The fixed point, as `(x, y)` from the top left corner. The default is the image's centre.
        fill: The value outside the image: a number, one for each channel, or a dict of those by field.
        field: The image's name or position, or a dict from fields to `"image"`, `"mask"`, `"masks"` or
            `"xyxy"`, which move together. Boxes or masks that it omits are refused; give None to leave one
            alone.

    Raises:
        ValueError: An argument is out of range, or `fill` does not fit a field.

    Example:
        >>> T.RandomRotation((90, 90), expand=True)(np.array([[1, 2, 3]], "u1")).tolist()
        [[3], [2], [1]]
    """

    degrees: Degrees
    interpolation: str = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _angles("degrees", self.degrees)
        _check_centre(self.center)
        if not isinstance(self.expand, bool | np.bool_):
            raise ValueError(f"expand must be True or False, not {self.expand!r}")

    def _move(self, images: JointFields, draws: Draws) -> None:
        sizes, angles = images.sizes, _between(_angles("degrees", self.degrees), draws.uniform(1)[0])
        matrices = matrices_of(_centres(self.center, sizes), -angles)
        if self.expand:
            sizes = self._expanded(sizes[:, ::-1], angles)[:, ::-1]
            matrices[:, :2, 2] += (sizes - images.sizes)[:, ::-1] / 2
        self._warp(images, matrices, sizes)

    def _expanded(self, sides: Ints, angles: Floats) -> Ints:
        """The width and height of the whole pixels that hold the image when it is turned back."""
        back = matrices_of(_centres(self.center, sides[:, ::-1]), angles)[:, :2]
        middles = (back[..., :2] * sides[:, None] / 2).sum(axis=2) + back[..., 2]
        spans = (np.abs(back[..., :2]) * sides[:, None]).sum(axis=2)
        low, high = np.trunc(np.array([middles - spans / 2, middles + spans / 2]) * 1e4) / 1e4
        is_right_angle = (angles % 90 == 0)[:, None] & (self.center is None)
        return np.asarray(np.where(is_right_angle, np.rint(spans), np.ceil(high) - np.floor(low)), np.int64)
