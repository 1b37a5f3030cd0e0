"""Datums and their databases, made and read by protobuf, py-lmdb and plyvel."""

import struct

import lmdb
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import headrace as hr
from headrace.formats import Datums


def _datum_class(packed):
    file = descriptor_pb2.FileDescriptorProto(name="datum.proto")
    fields, kinds = file.message_type.add(name="Datum").field, descriptor_pb2.FieldDescriptorProto
    names = ["channels", "height", "width", "data", "label", "float_data", "encoded"]
    types = {"data": kinds.TYPE_BYTES, "float_data": kinds.TYPE_FLOAT, "encoded": kinds.TYPE_BOOL}
    for number, name in enumerate(names, 1):
        fields.add(
            name=name, number=number, type=types.get(name, kinds.TYPE_INT32), label=kinds.LABEL_OPTIONAL
        )
    fields[5].label, fields[5].options.packed = kinds.LABEL_REPEATED, packed
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


Datum, PackedDatum = _datum_class(False), _datum_class(True)


def datum(label, size=12):
    """Half of it compresses."""
    data = np.random.default_rng(abs(label)).bytes(size // 2).ljust(size, b"\7")
    return Datum(channels=1, height=1, width=size, data=data, label=label).SerializeToString()


def numbered(count, size=12):
    return {b"%08d" % label: datum(label, size) for label in range(count)}


def plain(sample):
    """A sample in a form that `==` compares."""
    image, label = sample["image"], sample["label"]
    assert type(label) is int
    return label, image if type(image) is bytes else (image.shape, image.dtype.name, image.tobytes())


def decoded(value):
    """What `plain` should give for a serialized Datum."""
    message = Datum.FromString(value)
    if message.encoded:
        return message.label, message.data
    values = np.frombuffer(message.data, np.uint8) if message.data else np.float32(message.float_data)
    planes = values.reshape(message.channels, message.height, message.width)
    return plain({"image": planes.transpose(1, 2, 0), "label": message.label})


def samples(path):
    return list(map(plain, Datums(path)))


def surviving(path):
    """The samples that the skip policy delivers, and its errors."""
    with hr.Pipeline(Datums(path)).open(workers=0, on_error="skip", max_errors=None) as run:
        return list(map(plain, run)), list(map(str, run.errors))


def write_lmdb(path, records, **options):
    with (
        lmdb.open(str(path), 1 << 33, sync=False, **options) as database,
        database.begin(write=True) as writes,
    ):
        writes.cursor().putmulti(records.items())
    return path


def start_lmdb(path, version, page_bytes, last_page=1):
    """An empty LMDB as another machine would make it, which the library then carries on."""
    file, header = write_lmdb(path, {}, lib_version=version) / "data.mdb", 16 + 8 * version
    page = bytearray(file.read_bytes()[:256].ljust(page_bytes, b"\0"))
    struct.pack_into("<I", page, header + 24, page_bytes)
    struct.pack_into("<Q", page, header + 120, last_page)
    with file.open("wb") as output:
        output.write(page + b"\1" + page[1:])
        output.truncate((last_page + 1) * page_bytes)
    return path


def open_leveldb(path, **options):
    return pytest.importorskip("plyvel").DB(str(path), create_if_missing=True, **options)


def write_leveldb(path, records, *, tables=True, batch=1000, **options):
    items = list(records.items())
    with open_leveldb(path, **options) as database:
        for start in range(0, len(items), batch):
            with database.write_batch() as writes:
                for key, value in items[start : start + batch]:
                    writes.put(key, value)
    if tables:  # Opening turns the log into one.
        open_leveldb(path, **options).close()
    return path


def library_samples(path):
    """It changes the folder."""
    if (path / "CURRENT").exists():
        with open_leveldb(path) as database:
            return [decoded(value) for _, value in database]
    with lmdb.open(str(path)) as database, database.begin() as reads:
        return [decoded(value) for _, value in reads.cursor()]


WRITERS = {
    "lmdb": write_lmdb,
    "leveldb log": lambda path, records: write_leveldb(path, records, tables=False),
    "leveldb table": write_leveldb,
}
