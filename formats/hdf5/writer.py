"""Writing rows to an HDF5 file."""

import io
import os
import weakref
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.hdf5.types import BYTES_MARK, describe, object_dtype, object_kind, plain
from headrace.formats.paths import Path
from headrace.formats.writer import Writer

_CHUNK_BYTES = 256 << 10
_CHUNK_ROWS = 4096


class HDF5Writer(Writer):
    """Appends rows to the data sets of a new HDF5 file.

    Args:
        path: The file. It appears when the writer closes.
        compression: None or "gzip".

    Raises:
        ValueError: `compression` is anything else.

    Example:
        >>> with formats.HDF5Writer("a.h5") as writer:
        ...     writer.write({"x": np.ones((3, 2)), "name": ["a", "b", "c"]})
        >>> formats.HDF5("a.h5", ["x", "name"])[1]
        {'x': array([1., 1.]), 'name': 'b'}
    """

    def __init__(self, path: Path, compression: str | None = None) -> None:
        import h5py

        if compression and str(compression).lower() != "gzip":
            raise ValueError(f"compression must be None or 'gzip', not {compression!r}")
        super().__init__(path)
        self._compression = "gzip" if compression else None
        with self._all_or_nothing():
            self._output = _Output(self._draft)
            self._file = h5py.File(self._output, "w", libver=("earliest", "v108"))  # For HDF5 1.8 to read.
        # If the file were left open, HDF5 would close it after Python's shutdown, and call into `_output`.
        self._close_file = weakref.finalize(self, _close, self._file, self._output)
        self._datasets: dict[str, Any] = {}
        self._templates: dict[
            str, NDArray[Any]
        ] = {}  # Empty arrays with the first block's dtypes and shapes.
        self._rows = 0

    def write(self, block: Mapping[str, Any]) -> None:
        """Append a block of rows. The first block sets the fields, with their dtypes and shapes.

        Args:
            block: A dict of arrays or lists, all of one length. Slashes and nested dicts make groups.

        Raises:
            ValueError: The block is invalid or does not fit the first one, or the writer is closed. None of
                the block is written.
            OSError: The disk cannot be written. The writer then closes and keeps nothing.
        """
        self._check_open()
        try:
            arrays = self._check(block)
        except ValueError as error:
            raise ValueError(f"cannot write this block to {self._path}: {error}") from None
        if not (count := len(next(iter(arrays.values())))) and any(
            a.dtype == object for a in arrays.values()
        ):
            return  # An empty list has no dtype to create a data set with.
        with self._all_or_nothing():  # Half a block must not be published.
            for name, array in arrays.items():
                if name not in self._datasets:
                    self._datasets[name], self._templates[name] = self._create(name, array), array[:0].copy()
                self._append(self._datasets[name], array)
                self._output.check()
            self._rows += count

    def _check(self, block: Any) -> dict[str, NDArray[Any]]:
        if not isinstance(block, Mapping) or not (fields := list(_flatten(block, ""))):
            raise ValueError("a block is a dict from name to rows, as in {'image': images, 'label': labels}.")
        arrays = {name: _as_rows(name, values) for name, values in fields}
        if len(arrays) < len(fields) or any(b.startswith(f"{a}/") for a in arrays for b in arrays):
            raise ValueError(
                f"among {[name for name, _ in fields]}, a name is used twice, or as a group too."
            )
        if len({len(array) for array in arrays.values()}) > 1:
            shapes = ", ".join(f"{name!r} is {array.shape}" for name, array in arrays.items())
            raise ValueError(f"its fields differ in their number of rows: {shapes}.")
        if not self._templates:
            return arrays
        if arrays.keys() != self._templates.keys():
            raise ValueError(
                f"its fields are {list(arrays)}, but the first block's were {list(self._templates)}."
            )
        return {name: _fit(name, array, self._templates[name]) for name, array in arrays.items()}

    def _create(self, name: str, array: NDArray[Any]) -> Any:
        import h5py

        kind, row, dtype = object_kind(array.dtype), array.shape[1:], array.dtype
        if kind is not None:
            dtype = (
                h5py.string_dtype() if kind is str else h5py.vlen_dtype(np.uint8 if kind is bytes else kind)
            )
        tile = [max(size, 1) for size in row]
        rows = min(max(_CHUNK_BYTES // (prod(tile) * dtype.itemsize), 1), _CHUNK_ROWS)
        dataset = self._file.create_dataset(
            name,
            (0, *row),
            dtype,
            maxshape=(None, *(size or None for size in row)),
            chunks=(rows, *tile),
            compression=self._compression if kind is None else None,
        )
        if kind is bytes:
            dataset.attrs[BYTES_MARK] = 1
        return dataset

    def _append(self, dataset: Any, array: NDArray[Any]) -> None:
        dataset.resize(self._rows + len(array), axis=0)
        if object_kind(array.dtype) is bytes:
            array = np.frompyfunc(lambda value: np.frombuffer(value, np.uint8), 1, 1)(array)
        if array.size:  # Plain assignment would mistake ragged rows of equal length for a 2-D array.
            dataset.write_direct(np.ascontiguousarray(array).view(dataset.dtype), None, np.s_[self._rows :])

    def _finish(self) -> None:
        self._close_file()
        self._output.check()


class _Output(io.RawIOBase):
    """The file object that HDF5 writes to. It hides errors, since HDF5 crashes if it cannot close a file.

    After the first error, writes go to memory, where HDF5 can read them back. `check` raises that error.
    """

    def __init__(self, path: str) -> None:
        self._descriptor, self._pid = os.open(path, os.O_RDWR), os.getpid()
        self._error: BaseException | None = None
        self._unwritten: list[tuple[int, bytes]] = []
        # h5py seeks before each call. Keep the position here, since a forked child shares the descriptor's.
        position = io.BytesIO()
        self.seek, self.tell = position.seek, position.tell  # type: ignore[method-assign]

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def _is_writing(self) -> bool:
        return self._error is None and self._pid == os.getpid()  # A forked child must not write as it exits.

    def write(self, data: Any) -> int:
        view, start, done = memoryview(data), self.tell(), 0
        try:
            while self._is_writing() and done < len(view):
                done += os.pwrite(self._descriptor, view[done:], start + done)
        except BaseException as error:  # Ctrl-C too.
            self._error = error.with_traceback(None)  # The traceback would keep a view of HDF5's memory.
        if done < len(view):
            self._unwritten.append((start, bytes(view)))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self.tell()
        view[:] = os.pread(self._descriptor, len(view), start).ljust(len(view), b"\0")
        for offset, data in self._unwritten:
            first, last = max(offset, start), min(offset + len(data), start + len(view))
            if first < last:
                view[first - start : last - start] = data[first - offset : last - offset]
        return len(view)

    def truncate(self, size: Any = None) -> int:
        try:
            if self._is_writing():
                os.ftruncate(self._descriptor, size)
        except OSError as error:
            self._error = error
        return int(size)

    def release(self) -> None:
        self._unwritten.clear()
        os.close(self._descriptor)


def _close(file: Any, output: _Output) -> None:
    try:
        file.close()
    finally:
        output.release()


def _flatten(block: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for field, values in block.items():
        parts = [part for part in str(field).split("/") if part not in ("", ".")]
        if not isinstance(field, str) or not parts or "\0" in field:
            raise ValueError(f"{field!r} cannot be the name of a data set.")
        name = prefix + "/".join(parts)
        yield from _flatten(values, f"{name}/") if isinstance(values, Mapping) else [(name, values)]


def _as_rows(name: str, values: Any) -> NDArray[Any]:
    """The values as an array of numbers or records, or of an `object_dtype`."""
    from h5py import h5t

    try:
        listed = isinstance(values, list | tuple)
        # NumPy would turn numbers among strings into strings, and drop the NULs that a string ends in.
        if listed and not (values and all(hasattr(row, "shape") and not _is_text(row) for row in values)):
            array = np.array(values, object)
        elif listed and len({row.shape for row in values}) > 1:
            array = np.fromiter(values, object, len(values))
        else:
            array = np.asarray(values)
        if array.dtype.kind in "OSUT":
            array = _from_objects(array.astype(object))
        elif array.dtype.hasobject or not (array.dtype.kind in "biufc" or array.dtype.names):
            raise TypeError(f"HDF5 has no type for {array.dtype}")
        elif array.dtype.names:
            h5t.py_create(array.dtype, logical=True)  # It raises if a member has no type in HDF5.
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name!r} must hold numbers, strings or bytes: {error}.") from error
    if not array.ndim:
        raise ValueError(f"{name!r} is a single value. Give a list or an array with one entry for each row.")
    return array


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSUT")


def _from_objects(array: NDArray[Any]) -> NDArray[Any]:
    items = array.ravel().tolist()
    if all(isinstance(item, str) for item in items):
        if any(b"\0" in item.encode() for item in items):
            raise ValueError("a string cannot hold a NUL, so encode it as bytes")
        return np.array([*map(str, items)], object_dtype(str)).reshape(array.shape)
    if all(isinstance(item, bytes | bytearray) for item in items):
        return array.astype(object_dtype(bytes))
    rows = [np.asarray(item) for item in items] if np.ndim(items[0]) else [np.array(items)]
    if any(row.ndim != 1 or row.dtype.kind not in "biufc" for row in rows):
        raise TypeError("they are mixed, or are other things, or differ in shape with more than one axis")
    if not np.ndim(items[0]):
        if rows[0].dtype.kind == "f" and any(isinstance(a, int) and a != float(a) for a in items):
            raise ValueError("its integers would be rounded")
        return rows[0].reshape(array.shape)
    dtype = plain(np.result_type(*({row.dtype for row in rows if row.size} or [rows[0].dtype])))
    return _ragged(rows, dtype).reshape(array.shape)


def _ragged(rows: Any, dtype: Any) -> NDArray[Any]:
    return np.fromiter((_cast(row, dtype) for row in rows), object, len(rows)).view(object_dtype(dtype))


def _cast(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    if array.dtype == dtype or not array.size:
        return np.ascontiguousarray(array, dtype)
    kinds = {array.dtype.kind, dtype.kind}
    if (len(kinds) > 1 and kinds != {"i", "u"}) or not kinds <= set("iufc"):
        raise ValueError(f"it is {describe(array.dtype)}, and not {describe(dtype)}")
    with np.errstate(all="ignore"):
        cast = np.ascontiguousarray(array, dtype)
    if not np.array_equal(cast, array, equal_nan=True):
        raise ValueError(f"its {array.dtype} values would change as {dtype}")
    return cast


def _fit(name: str, array: NDArray[Any], template: NDArray[Any]) -> NDArray[Any]:
    """`array` in the dtype of the first block. It raises if the shape differs, or a value would change."""
    kind, given = object_kind(template.dtype), object_kind(array.dtype)
    try:
        if not len(array):
            return template
        if isinstance(kind, np.dtype) and given is None and array.ndim == template.ndim + 1 == 2:
            return _ragged(array, kind)  # These ragged rows happen to have one length.
        if array.shape[1:] != template.shape[1:]:
            raise ValueError(f"its rows have the shape {array.shape[1:]}, and not {template.shape[1:]}")
        if isinstance(kind, np.dtype) and isinstance(given, np.dtype):
            return _ragged(array.ravel(), kind).reshape(array.shape)
        if kind is not given:
            raise ValueError(f"it is {describe(array.dtype)}, and not {describe(template.dtype)}")
        return array if kind else _cast(array, template.dtype)
    except ValueError as error:
        raise ValueError(f"{name!r} does not fit the first block: {error}. Convert it first.") from None
