"""The layers that read and write HDF5 files."""

import errno
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace import FormatError, Pipeline, formats
from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.layers.base import SourceDataLayer, lines_of
from headrace.caffe.parameters import LocalPath, Positive
from headrace.formats import urls


@dataclass(frozen=True)
class HDF5DataParameter:
    source: LocalPath
    batch_size: Positive
    shuffle: bool = False


class _Rows(formats.HDF5):
    """Casts each data set's rows to the dtype of its top."""

    stateless = immutable = fresh_columns = True
    dtypes: dict[str, np.dtype[Any]]

    def parse(self, records: Sequence[bytes], ids: Any) -> Any:
        columns = super().parse(records, ids)
        return {name: _as_numbers(name, columns[name], dtype) for name, dtype in self.dtypes.items()}


@register_layer("HDF5Data")
class HDF5DataLayer(SourceDataLayer, _inherits=False):
    """`type: "HDF5Data"`: fills each top with rows of the HDF5 data set of the same name.

    Args:
        source: A text file that lists the HDF5 files.
        batch_size: The rows in a batch.
        shuffle: Whether to shuffle each epoch, across all the files.
        tops: The names of the data sets. The default is "data" and "label".
        **options: `prefetch`, and the keywords of `Layer`.

    Example:
        >>> from headrace import caffe
        >>> with formats.HDF5Writer("a.h5") as writer:
        ...     writer.write({"x": [4, 5, 6]})
        >>> with open("list.txt", "w") as file:
        ...     print("a.h5", file=file)
        >>> top = [caffe.Blob()]
        >>> with caffe.HDF5DataLayer(source="list.txt", batch_size=2, tops=["x"]) as layer:
        ...     layer.setup([], top)
        ...     layer.forward([], top)
        >>> top[0].data.tolist()
        [4.0, 5.0]
    """

    messages = {"hdf5_data_param": HDF5DataParameter}  # noqa: RUF012
    hdf5_data_param: HDF5DataParameter
    _top_counts = None

    def data_layer_setup(self, bottom: Blobs, top: Blobs) -> None:
        """Open the listed files, and shape each top by a row of its data set."""
        param, names = self.hdf5_data_param, self.tops or ("data", "label")[: len(top)]
        if len(names) != len(top):
            raise self._error(f"it has {len(top)} tops, but `tops` names the data sets {[*names]}.")
        rows = _Rows(_listed_files(param.source), list(names))
        rows.dtypes = {name: blob.dtype for name, blob in zip(names, top, strict=True)}
        if not len(rows):
            raise self._error(f"the files that {param.source!r} lists have no rows.")
        for blob, row in zip(top, rows[0].values(), strict=True):
            blob.reshape(param.batch_size, *np.shape(row))
        epoch = Pipeline(rows, seed=self.seed)
        self._samples = self._shard((epoch.shuffle() if param.shuffle else epoch).repeat())


def _as_numbers(name: str, column: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(column, list) and len({np.shape(row) for row in column}) > 1:
        raise FormatError(f"the rows of the data set {name!r} differ in shape.")
    if (array := np.asarray(column)).dtype.kind not in "buif":
        raise FormatError(f"the data set {name!r} must hold numbers, not {array.dtype}.")
    return array.astype(dtype, copy=False)


def _listed_files(file: str) -> list[str]:
    """The paths in a list. Caffe splits at every space, but here a line that names a file is kept whole."""
    import h5py

    if h5py.is_hdf5(os.path.expanduser(file)):
        raise FormatError(f"{file} is an HDF5 file, but source must be a text file that lists such files.")
    paths = []
    for number, line in lines_of(file):
        if line.startswith("# "):
            continue
        try:
            urls.check_local(line, "a listed file")
        except ValueError as error:
            raise FormatError(f"{file}, line {number}: {error}") from None
        whole = os.path.expanduser(line.strip('",;'))
        for path in [whole] if os.path.isfile(whole) else map(os.path.expanduser, line.split()):
            if not os.path.isfile(path):
                message = f"{file}, line {number}: there is no such file, from the working directory"
                raise FileNotFoundError(errno.ENOENT, message, path)
            paths.append(path)
    if not paths:
        raise FormatError(f"{file} lists no HDF5 files.")
    return paths


@dataclass(frozen=True)
class HDF5OutputParameter:
    file_name: LocalPath


@register_layer("HDF5Output")
class HDF5OutputLayer(Layer):
    """`type: "HDF5Output"`: appends its two bottoms to the data sets "data" and "label" in each forward.

    As in Caffe, the data sets have at least four axes.

    Args:
        file_name: The HDF5 file. It appears when the layer is closed or dropped, unless an error ends the
            layer's `with` block.
        **options: As for `Layer`.

    Example:
        >>> from headrace import caffe
        >>> bottom = [caffe.Blob(2, 3), caffe.Blob(2)]
        >>> with caffe.HDF5OutputLayer(file_name="out.h5") as layer:
        ...     layer.setup(bottom, [])
        ...     layer.forward(bottom, [])
        >>> formats.HDF5("out.h5", "data")[0]["data"].shape
        (3, 1, 1)
    """

    messages = {"hdf5_output_param": HDF5OutputParameter}  # noqa: RUF012
    hdf5_output_param: HDF5OutputParameter
    _writer: Any = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Start a new file."""
        self._check_blobs(bottom, top, tops=(0,), bottoms=2)
        self.close()  # Otherwise the writer from an earlier setup could later replace the new file.
        self._writer = formats.HDF5Writer(self.hdf5_output_param.file_name)
        self._if_dropped = weakref.finalize(self, self._writer.close)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Append the rows of the two bottoms."""
        writer, blocks = self._after_setup(self._writer), {}
        for name, blob in zip(("data", "label"), bottom, strict=True):
            padding = (1,) * (4 - blob.num_axes())
            blocks[name] = blob.cpu_data().reshape(blob.shape + padding)
        if bottom[0].shape[:1] != bottom[1].shape[:1]:
            raise self._error(f"its bottoms, {bottom[0].shape} and {bottom[1].shape}, differ in their rows.")
        try:
            writer.write(blocks)
        except ValueError as error:
            raise self._error(str(error)) from error

    def close(self) -> None:
        """Finish the file, and give it its name."""
        self.__exit__(None, None, None)

    def __exit__(self, *error: Any) -> None:
        if self._writer is not None:
            self._if_dropped.detach()
            self._writer.__exit__(*error)
