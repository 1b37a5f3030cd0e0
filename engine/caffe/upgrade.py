"""A net's file as a list of modern layers, whichever of Caffe's syntaxes it is in."""

import logging
from dataclasses import replace

from headrace.caffe.prototxt import Node

_log = logging.getLogger("headrace")

_V1_TYPES = {
    "DATA": ("5", "Data"),
    "HDF5_DATA": ("9", "HDF5Data"),
    "HDF5_OUTPUT": ("10", "HDF5Output"),
    "IMAGE_DATA": ("12", "ImageData"),
    "WINDOW_DATA": ("24", "WindowData"),
    "MEMORY_DATA": ("29", "MemoryData"),
    "DUMMY_DATA": ("32", "DummyData"),
}
_MOVED = ("scale", "mean_file", "crop_size", "mirror")
# For each type: the message that once held the transformation, and its fields that Caffe 1.0 never reads.
_UNREAD = {
    "Data": ("data_param", (*_MOVED, "rand_skip", "force_encoded_color")),
    "ImageData": ("image_data_param", _MOVED),
    "WindowData": ("window_data_param", _MOVED[1:]),
}
_SOLVER_FIELDS = {"net", "net_param", "train_net", "train_net_param", "test_net", "base_lr", "max_iter"}


def layers_of(net: Node) -> list[Node]:
    modern, old = net.all("layer"), net.all("layers")
    if modern and old:
        raise old[0].error(f"V1's `layers` cannot be mixed with `layer`, as on line {modern[0].line}.")
    if not modern and not old and (solver := [f for f in net.fields if f.name in _SOLVER_FIELDS]):
        raise solver[0].error(
            f"{solver[0].name} makes this a solver's file, not a net's. Give the file that its `net` names, "
            "or save what is inside its `net_param` as one."
        )
    return _inputs(net) + modern + [_from_v1(layer) for layer in old]


def text_of(layer: Node, name: str) -> str:
    return next((field.text or "" for field in layer.all(name)), "")


def as_read(layer: Node) -> Node:
    """An active layer with Caffe's defaults, and without the fields that Caffe would ignore."""
    if text_of(layer, "type") == "HDF5Data" and (transform := layer.get("transform_param")):
        raise transform.error("HDF5Data takes no transform_param. Store the data as it is to be used.")
    name, unread = _UNREAD.get(text_of(layer, "type"), ("", ()))
    if (param := layer.get(name)) is None:
        return layer
    for field in param.only(*unread).fields:
        remedy = " It belongs in transform_param." if field.name in _MOVED else ""
        _log.warning("%s: %s.%s is ignored, as in Caffe.%s", field.where, name, field.name, remedy)
    if name == "data_param" and not param.all("backend"):
        param = _with(param, Node("backend", param.file, param.line, "LEVELDB"))
    return _with(layer, param.without(*unread))


def _with(message: Node, *fields: Node) -> Node:
    return replace(message, fields=message.without(*(field.name for field in fields)).fields + fields)


def _from_v1(layer: Node) -> Node:
    if layer.all("layer"):
        raise layer.error(
            "this is V0 syntax, from before 2014. Convert it with Caffe's upgrade_net_proto_text."
        )
    written = text_of(layer, "type").upper()
    kind = next((new for old, (number, new) in _V1_TYPES.items() if written in (old, number)), None)
    if kind is not None:
        layer = _with(layer, replace(layer.all("type")[0], text=kind, quoted=True))
    name, _ = _UNREAD.get(text_of(layer, "type"), ("", ()))
    if (param := layer.get(name)) and (moved := param.only(*_MOVED).fields):
        transform = layer.get("transform_param") or Node("transform_param", param.file, param.line)
        layer = _with(layer, param.without(*_MOVED), _with(transform, *moved))
    return layer


def _inputs(net: Node) -> list[Node]:
    """The net's own `input` fields, as a layer."""
    names, shapes, dims = net.all("input"), net.all("input_shape"), net.all("input_dim")
    if not (given := names + shapes + dims):
        return []
    if (len(shapes), len(dims)) not in ((len(names), 0), (0, 4 * len(names))):
        raise given[0].error(
            f"each input needs one input_shape, or else four input_dim, but there are {len(names)} of input, "
            f"{len(shapes)} of input_shape and {len(dims)} of input_dim."
        )

    def message(name: str, fields: list[Node]) -> Node:
        return Node(name, net.file, names[0].line, fields=tuple(fields))

    dims = [replace(dim, name="dim") for dim in dims]
    shapes += [message("shape", dims[at : at + 4]) for at in range(0, len(dims), 4)]
    fields = [replace(names[0], name="name", text="input"), replace(names[0], name="type", text="Input")]
    fields += [replace(name, name="top") for name in names]
    return [message("layer", [*fields, message("input_param", [replace(s, name="shape") for s in shapes])])]
