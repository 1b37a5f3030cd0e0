"""Enough of protobuf's encoding for an Example or a Datum, so that the data owes nothing to our parsers."""


def field(number, value):
    """An integer or bytes, as the field with this number."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def example(features):
    """An Example, from bytes and arrays of integers or float32, by name."""
    entries = (field(1, name.encode()) + field(2, _feature(value)) for name, value in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def _feature(value):
    if isinstance(value, bytes):
        return field(1, field(1, value))
    if value.dtype.kind == "f":
        return field(2, field(1, value.tobytes()))
    return field(3, field(1, b"".join(map(_varint, value.ravel().tolist()))))


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
