"""Protobuf classes in a descriptor pool of our own, so that they never clash with TensorFlow's or Caffe's."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(package: str, schema: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """A proto2 class for each entry of `schema`, such as `{"Shape": ["packed int64 dim 1"]}`.

    A field is its rule, type, name and number. The rule is "optional", "repeated", "packed", or "oneof" for
    the members of the message's one choice, which is called "kind".
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package)
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for rule, kind, name, number in map(str.split, fields):
            field = message.field.add(name=name, number=int(number))
            field.label = _Field.LABEL_REPEATED if rule in ("repeated", "packed") else _Field.LABEL_OPTIONAL
            if kind in schema:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if rule == "packed":
                field.options.packed = True
            if rule == "oneof":
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    descriptors = {name: pool.FindMessageTypeByName(f"{package}.{name}") for name in schema}
    return {name: message_factory.GetMessageClass(descriptor) for name, descriptor in descriptors.items()}
