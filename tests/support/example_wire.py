"""Examples written byte by byte, in every way that the wire format allows, and checks against protobuf."""

import struct

import numpy as np

from headrace import FormatError
from headrace.formats import VarLen, parse_example
from headrace.formats.columns import to_samples
from headrace.formats.tfrecord.examples import FeatureParser

KINDS = {"bytes": 1, "float32": 2, "int64": 3}
KEYS = {"": "int64", "a": "int64", "a\0": "bytes", "12345678": "float32", "image/object/é/xmin": "float32"}
PARSER = FeatureParser({key: VarLen(kind) for key, kind in KEYS.items()})


def varint(number, padding=0):
    number %= 1 << 64
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    groups = (groups + [0] * padding)[:10]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def sized(number, *parts):
    return varint(number << 3 | 2) + varint(len(body := b"".join(parts))) + body


def example(*entries):
    return sized(1, *(sized(1, entry) for entry in entries))


def ints(*numbers):
    return sized(3, sized(1, *map(varint, numbers)))


def random_example(rng):
    """A valid Example, from a `random.Random`."""
    odd = rng.choice([0, 0.1, 0.4])

    def field(number, wire, body):
        tag = varint(number << 3 | wire, rng.random() < odd / 4)
        return tag + (varint(len(body), rng.random() < odd / 4) if wire == 2 else b"") + body

    def unknown():
        number, wire = rng.choice([4, 15, 16, 70000]), rng.choice([0, 1, 2, 3, 5])
        if wire == 3:
            return field(number, 3, unknown() + sized(1, b"x")) + varint(number << 3 | 4)
        return field(
            number, wire, varint(rng.getrandbits(64)) if wire == 0 else rng.randbytes(8 >> (wire == 5))
        )

    def message(parts):
        return b"".join(part + (unknown() if rng.random() < odd else b"") for part in [b"", *parts])

    def some(make):
        return [make() for _ in range(rng.choice([0, 2, 3]) if rng.random() < odd else 1)]

    def run(kind):
        count = rng.choice([0, 1, 1, 2, 5, 40])
        if kind == "bytes":
            return b"".join(field(1, 2, rng.randbytes(rng.choice([0, 1, 9]))) for _ in range(count))
        if kind == "float32":
            values, wire = [struct.pack("<f", rng.gauss(0, 9)) for _ in range(count)], 5
        else:
            numbers = [rng.getrandbits(rng.choice([3, 8, 33, 64])) for _ in range(count)]
            values, wire = [varint(number, rng.random() < odd) for number in numbers], 0
        if rng.random() < odd:
            return b"".join(field(1, wire, value) for value in values)
        return field(1, 2, b"".join(values))

    def entry():
        key = rng.choice([*KEYS, "b", "123456789", "image/object/é/xmax"])

        def values():
            kind = KEYS[key] if key in KEYS and rng.random() > odd / 3 else rng.choice(list(KINDS))
            return field(KINDS[kind], 2, message(some(lambda: run(kind))))

        parts = some(lambda: field(1, 2, key.encode())) + some(lambda: field(2, 2, message(some(values))))
        if rng.random() < odd:
            rng.shuffle(parts)
        return field(1, 2, message(parts))

    return message(some(lambda: field(1, 2, message([entry() for _ in range(rng.randrange(5))]))))


def mutated(record, rng):
    record = bytearray(record)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, new = (
            rng.randrange(len(record) + 1),
            bytes([rng.choice([0, 8, 10, 13, 18, 255, rng.randrange(256)])]),
        )
        size, new = rng.choice([(1, new)] * 6 + [(0, new), (1, b""), (len(record), b""), (11, b"\xff" * 11)])
        record[at : at + size] = new
    return bytes(record)


def parse(parser, records):
    bounds = np.cumsum([0, *map(len, records)])
    return to_samples(parser(np.frombuffer(bytearray().join(records), np.uint8), bounds[:-1], bounds[1:]))


def plain(values):
    """Comparable with ==, and NaN too."""
    if isinstance(values, dict):
        return {key: plain(item) for key, item in values.items()}
    if isinstance(values, list):
        return list(map(plain, values))
    if isinstance(values, np.ndarray | np.generic):
        return values.dtype.name, values.shape, [repr(item) for item in values.ravel().tolist()]
    return values


def check_against_protobuf(record):
    """What protobuf reads, the kernel reads alike. Returns the sample, or None if either refuses it."""
    try:
        found = parse(PARSER, [record])[0]
    except FormatError as error:
        found = str(error)
    try:
        expected = parse_example(record)
    except FormatError:
        return None  # The kernel may have passed over the damage, in a feature that it did not need.
    if isinstance(found, str):
        if "not an Example" in found:  # Its field 1 is not a message.
            assert not expected, record
        else:
            key = next(key for key in KEYS if f"feature {key!r} holds" in found)
            assert getattr(expected[key], "dtype", np.dtype(bytes)).name != KEYS[key] or not len(
                expected[key]
            )
        return None
    for key, kind in KEYS.items():
        values = expected.get(key, [])
        if isinstance(values, list) and not values and kind != "bytes":
            values = np.empty(0, kind)
        assert plain(found[key]) == plain(values), record
    return found
