"""Enough of protobuf's encoding for an Example or a Datum, so that the data owes nothing to our parsers."""


def field(number, value):
    """An integer or bytes, as the field with this number."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
