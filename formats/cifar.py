"""The binary versions of CIFAR-10 and CIFAR-100: label bytes, and then three planes of 32 by 32."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from headrace.formats.access import StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.errors import FormatError
from headrace.formats.fixed_length import FixedLength
from headrace.formats.paths import Path
from headrace.formats.source import Ids


class _Cifar(FixedLength):
    _classes: ClassVar[dict[str, int]]
    """The labels that start a record, and how many classes each has."""

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        super().__init__(files, len(self._classes) + 3 * 32 * 32, storage_options=storage_options)

    def _layout(self) -> str:
        return f"{super()._layout()}, as in the .bin files of the binary version of {type(self).__name__}"

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        rows = super().parse(records, ids)
        columns = {"image": rows[:, len(self._classes) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)}
        for (name, classes), labels in reversed([*zip(self._classes.items(), rows.T, strict=False)]):
            if (highest := labels.max()) >= classes:
                raise FormatError(
                    f"its {name} is {highest}, but {type(self).__name__} has {classes} classes. "
                    "The file is damaged, or of another data set: FixedLength reads any."
                )
            columns[name] = labels.tolist()
        return columns

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._files!r})"


class Cifar10(_Cifar):
    """`{"image": uint8 array of 32 by 32 by 3, "label": int}`, from files such as `data_batch_1.bin`."""

    _classes: ClassVar = {"label": 10}


class Cifar100(_Cifar):
    """As `Cifar10`, with `"coarse_label"` too, from `train.bin` or `test.bin`."""

    _classes: ClassVar = {"coarse_label": 20, "label": 100}
