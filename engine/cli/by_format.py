"""All that differs between the formats that the commands read. `Dataset` says what each setting means."""

import json
import os
from collections.abc import Iterable
from typing import Any

import headrace as hr
from headrace import formats
from headrace.cli.dataset import Dataset
from headrace.cli.fields import Fields, are_examples, example_fields, tar_fields, usual_image_suffix
from headrace.cli.hdf5_rows import datasets_to_read, shapes_in
from headrace.cli.layout import files_of
from headrace.cli.pixels import decode
from headrace.cli.sniff import IMAGE_SUFFIXES, head_of, is_encoded
from headrace.cli.tables import columns, open_table
from headrace.cli.text import counted, some
from headrace.formats import urls
from headrace.formats.detect import IMAGE_EXTENSIONS


class _Folder(Dataset):
    lists_labels = True

    def _open(self) -> formats.Source:
        source = formats.ImageFolder(self._only(self.files))
        self.classes = source.classes
        return source

    def part_names(self) -> Iterable[str]:
        return self.classes

    def sample_names(self) -> list[str]:
        return _from_folder(self.files[0], self.source)


class _Images(Dataset):
    usual_label, name_field = None, "path"

    def _open(self) -> formats.Source:
        self._folder = os.path.commonpath([os.path.dirname(file) for file in self.files])
        return formats.Files(self.files)

    def fields(self, record: Any) -> Fields:
        return {"image": record["data"], "path": record["path"][len(self._folder) :].lstrip("/")}

    def image_column(self) -> str | None:
        return "data"

    def part_names(self) -> Iterable[str]:
        return ()

    def sample_names(self) -> list[str]:
        return _from_folder(self._folder, self.source)


class _List(Dataset):
    lists_labels = takes_root = True

    def _open(self) -> formats.Source:
        file = self._only(self.files)
        try:
            self._columns = columns(file, self.image, self.label)
            source = formats.ImageList(file, self.root, **self._columns)
        except ValueError as error:  # A URL of a kind that cannot be read.
            raise hr.Error(str(error)) from None
        if self._columns.get("label") is not None:
            self.label = None  # The options have named columns, and the fields keep their own names.
        self.image = None
        try:
            len(source)  # A fault of the table is not one of its first records.
        except hr.FormatError as error:
            if not str(error).endswith("root=."):
                raise
            raise hr.Error(f"{error} If the file lists no images, pass --format text.") from None
        return source

    def finds_mask(self, label: Any) -> bool | None:
        start = self.root or os.path.dirname(self.files[0])
        if (
            not (isinstance(label, str) and label.lower().endswith(IMAGE_EXTENSIONS))
            or "://" in start + label
        ):
            return None
        name = label.replace("\\", "/")
        return os.path.isfile(
            os.path.join(os.path.expanduser(start), name.lstrip("/") if self.root else name)
        )

    def sample_names(self) -> list[str]:
        # Caffe's keys keep a leading "./" or "/", which the source has dropped.
        with open_table(self.files[0], **self._columns) as table:
            return [urls.public(path) for _, path, _ in table.rows(self.files[0])]


class _Text(Dataset):
    free_form = True

    def _open(self) -> formats.Source:
        return formats.TextLines(self.files)

    def fields(self, record: Any) -> Fields:
        return {"text": record}


class _TFRecord(Dataset):
    free_form = packed = True

    def _open(self) -> formats.Source:
        return formats.TFRecord(self.files)

    def peek(self, records: list[Any]) -> None:
        self.examples = self.uneven = are_examples(records)
        super().peek(records)

    def fields(self, record: Any) -> Fields:
        return example_fields(record) if self.examples else {"record": record}


class _Tar(Dataset):
    free_form = packed = uneven = untyped = True

    def _open(self) -> formats.Source:
        return formats.Tar(self.files)

    def peek(self, records: list[Any]) -> None:
        self._usual_suffix = usual = usual_image_suffix(records)
        if any(usual not in record and usual in self.fields(record) for record in records):
            self.notes.append(f"not every image is a {usual!r}, so a pipeline must give them one field.")
        super().peek(records)

    def fields(self, record: Any) -> Fields:
        return tar_fields(record, self._usual_suffix)

    def verify(self, fields: Fields, *, image: bool = True) -> None:
        """A member must also be what its extension says."""
        super().verify(fields, image=image)
        for name, value in fields.items():
            suffix = name.rpartition(".")[2]
            if suffix in IMAGE_SUFFIXES and name != self.image and not is_encoded(value):
                decode(value)  # It raises, with the reason.
            elif suffix == "json":
                try:
                    json.loads(value)
                except (ValueError, RecursionError) as error:
                    raise hr.FormatError(f"its {name!r} is not JSON: {error}") from None


class _Hdf5(Dataset):
    free_form = uneven = True

    def _open(self) -> formats.Source:
        # "/images" and "images" are one data set, and the source's fields have the second name.
        self.image, self.label = (name and name.strip("/") for name in (self.image, self.label))
        return formats.HDF5(self.files, datasets_to_read(self.files[0], [self.image, self.label], self.notes))

    def image_column(self) -> str | None:
        return self.image

    def verify_files(self) -> None:
        """The samples have only the data sets of the first file that share a row count."""
        for file in self.files if self.label is None and self.image is not None else ():
            for name, shape in shapes_in(file).items():
                if (
                    shape
                    and name.lower().rpartition("/")[2] in ("label", "labels")
                    and name not in self.names
                ):
                    raise hr.Error(
                        f"not every image has a label: {file} has {counted(shape[0], 'row')} of {name!r}, "
                        f"for {counted(len(self.source), 'image')} in all. See --label."
                    )

    def is_planar(self, value: Any) -> bool:
        shape: tuple[int, ...] = getattr(value, "shape", ())
        return len(shape) == 3 and shape[2] > max(shape[0], 4)


class _Lmdb(Dataset):
    is_caffe = sparse = True

    def _open(self) -> formats.Source:
        files = [file for file in self.files if not file.endswith(("lock.mdb", "-lock"))]
        return formats.Datums(self._only(files or self.files))


class _LevelDb(Dataset):
    is_caffe, estimable = True, False

    def _open(self) -> formats.Source:
        return formats.Datums(self._only(sorted(set(map(os.path.dirname, self.files)))))


class _Cifar10(Dataset):
    def _open(self) -> formats.Source:
        return formats.Cifar10(self.files)


class _Cifar100(Dataset):
    def _open(self) -> formats.Source:
        return formats.Cifar100(self.files)


class _Mnist(Dataset):
    def _open(self) -> formats.Source:
        if len(self.files) != 2:
            found = some(map(os.path.basename, self.files))
            raise hr.Error(
                f"MNIST takes one file of images and one of labels, but found {found}. Name the two."
            )
        by_axes = sorted(self.files, key=lambda file: head_of(file)[0][3:4], reverse=True)
        return formats.Mnist(*by_axes)


BY_FORMAT: dict[str, type[Dataset]] = {
    "folder": _Folder,
    "images": _Images,
    "list": _List,
    "text": _Text,
    "tfrecord": _TFRecord,
    "tar": _Tar,
    "hdf5": _Hdf5,
    "lmdb": _Lmdb,
    "leveldb": _LevelDb,
    "cifar10": _Cifar10,
    "cifar100": _Cifar100,
    "mnist": _Mnist,
}


def _from_folder(folder: str, source: formats.Source) -> list[str]:
    return [os.path.relpath(file, folder) for file in files_of(source)]
