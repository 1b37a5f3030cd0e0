"""`type: "HDF5Output"`: two blobs, appended to a file."""

import weakref
from dataclasses import dataclass
from typing import Any

from headrace import formats
from headrace.caffe.layer import Blobs, Layer, register_layer
from headrace.caffe.parameters import LocalPath


@dataclass(frozen=True)
class HDF5OutputParameter:
    file_name: LocalPath


@register_layer("HDF5Output")
class HDF5OutputLayer(Layer):
    """Each forward appends its two bottoms to the data sets "data" and "label", with four axes as in Caffe.

    `file_name` appears when the layer is closed or dropped. An error that ends a `with` block discards it.
    """

    messages = {"hdf5_output_param": HDF5OutputParameter}  # noqa: RUF012
    hdf5_output_param: HDF5OutputParameter
    _writer: Any = None

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        """Start a new file."""
        self._check_blobs(bottom, top, tops=(0,), bottoms=2)
        self.close()  # Or an earlier writer would publish over this one, later.
        self._writer = formats.HDF5Writer(self.hdf5_output_param.file_name)
        self._if_dropped = weakref.finalize(self, self._writer.close)

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        """Append the rows of the two bottoms."""
        writer, blocks = self._from_setup(self._writer), {}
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
