"""Conversions for a batch that refuse to change a value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.batch import as_array, as_tensor
from headrace.runtime.chunk import is_tensor

_WHOLE_IN_FLOAT32 = 2**24  # Beyond this, float32 lacks even some whole numbers.
_MOST_ROUNDING = 1 / 8  # That of the coarsest float. Any more is an overflow or an underflow.


def narrowed(wide: NDArray[Any], field: str) -> NDArray[Any]:
    """Python's floats or complex numbers, in single precision. Only small ones may be rounded."""
    dtype = np.dtype(np.float32 if wide.dtype.kind == "f" else np.complex64)
    if np.abs(wide).max() <= _WHOLE_IN_FLOAT32:
        return wide.astype(dtype)
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    for part in (np.real, np.imag):
        if (changed := (np.abs(part(wide)) > _WHOLE_IN_FLOAT32) & (part(narrow) != part(wide))).any():
            raise ValueError(
                f"cannot batch {field}: {dtype} would change {wide[changed][0].item()} to "
                f"{narrow[changed][0].item()}. Give the values as np.{wide.dtype} to keep them, "
                f"or as np.{dtype} to round them."
            )
    return narrow


def check_integers(integers: NDArray[Any], dtype: np.dtype[Any], field: str) -> None:
    """Refuse those that the float `dtype` would change."""
    whole = 2 ** (np.finfo(dtype).nmant + 1)
    if not integers.size or -whole <= int(integers.min()) <= int(integers.max()) <= whole:
        return
    with np.errstate(over="ignore"):
        floats = integers.astype(dtype)
    # Python compares an integer with a float exactly, and NumPy does not.
    if (changed := integers.astype(object) != floats.astype(object)).any():
        raise ValueError(
            f"cannot batch {field}: its dtypes differ, and {dtype} would change the integer "
            f"{integers[changed][0]} to {floats[changed][0].item()}. Give every sample the same dtype."
        )


def padding_in(dtype: Any, value: Any, field: str) -> NDArray[Any]:
    """`value` in a dtype of NumPy's or torch's. A float may be rounded, but an integer is a marker."""
    given = as_array(value) if is_tensor(type(value)) else np.asarray(value)
    try:
        if (cast := _held(dtype, given)) is not None:
            return cast
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"cannot pad {field}: {dtype} cannot hold the pad_value {value!r}. "
        "Give pad_value as a dict, with a value that fits each field, or convert the field to a wider dtype."
    )


def _held(dtype: Any, given: NDArray[Any]) -> NDArray[Any] | None:
    ours = dtype if isinstance(dtype, np.dtype) else np.dtype(np.float32)
    if ours.kind not in "buifc":
        cast = given.astype(ours)
        return None if ours.kind in "SU" and (cast != given.astype(ours.kind)).any() else cast
    with np.errstate(all="ignore"):
        cast = (given if ours.kind == "c" else given.real).astype(ours)
        if ours is not dtype:
            cast = as_array(as_tensor(cast).to(dtype))
        if cast.tolist() == given.tolist():
            return cast
        rounds = ours.kind in "fc" and given.dtype.kind in "fc"
        close = rounds and np.allclose(cast.astype(complex), given, _MOST_ROUNDING, 0, equal_nan=True)
    return cast if close else None
