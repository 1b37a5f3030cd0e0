"""From a net's file to the layers that run: which are active, and what each is built with."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace import FormatError, Pipeline
from headrace.caffe.errors import naming
from headrace.caffe.layer import TYPES, Layer, Setting
from headrace.caffe.layers.base import BaseDataLayer, BasePrefetchingDataLayer
from headrace.caffe.layers.custom import PipelineLayer
from headrace.caffe.parameters import NetState, Phase, Positive, Rules, build
from headrace.caffe.prototxt import Node, as_read, layers_of, text_of

_log = logging.getLogger("headrace")

_WIRING = ("name", "top", "bottom", "phase")
_KINDS_OF_PARAM = """accuracy argmax batch_norm bias concat contrastive_loss convolution crop data dropout
    dummy_data eltwise elu embed exp flatten hdf5_data hdf5_output hinge_loss image_data infogain_loss
    inner_product input log loss lrn memory_data mvn parameter pooling power prelu python recurrent reduction
    relu reshape scale sigmoid slice softmax spp tanh threshold tile transform window_data"""
# Caffe's own fields of a layer. Those that a type does not read cannot change its data.
_KNOWN = (
    *("type", "include", "exclude", "loss_weight", "param", "blobs", "propagate_down"),
    *("blobs_lr", "weight_decay", "blob_share_mode"),
    *(f"{kind}_param" for kind in _KINDS_OF_PARAM.split()),
)


@dataclass(frozen=True)
class _Wiring:
    name: str = ""
    top: tuple[str, ...] = ()
    bottom: tuple[str, ...] = ()
    phase: Phase | None = None


@dataclass(frozen=True)
class _Depth:
    prefetch: Positive = 4


class Placed(NamedTuple):
    layer: Layer
    bottoms: tuple[str, ...]


@dataclass(frozen=True)
class Assembly:
    setting: Setting
    state: NetState
    device: str
    sources: Mapping[str, Pipeline]
    strict: bool
    allow_python: bool

    def layers(self, net: Node) -> list[Placed]:
        """The layers to run, in order. None has opened its data yet."""
        nodes, state = layers_of(net), self.state
        if unknown := self.sources.keys() - {text_of(node, "name") for node in nodes}:
            names = [text_of(node, "name") for node in nodes if not node.all("bottom")]
            raise ValueError(f"sources names the layer {min(unknown)!r}, but the data layers are {names}")
        if own := net.get("state"):
            state = replace(state, stage=build(NetState, own, strict=self.strict).stage + state.stage)
        placed: list[Placed] = []
        reasons: list[str] = []
        ours: set[str | None] = set()  # The blobs whose values no layer that we pass over has changed.
        for node in nodes:
            title = f"layer {text_of(node, 'name')!r}"
            if not self._concerns_us(node, ours):
                if ours & (tops := {top.text for top in node.all("top")}) and _may_run(node, state):
                    ours -= tops
                continue
            with naming(title):
                rules = build(Rules, node.only("include", "exclude"), strict=self.strict)
                if not rules.admit(state):
                    reasons.append(f"On line {node.line}, {title} {rules}.")
                elif obstacle := self._obstacle(node):
                    if self.strict:
                        raise node.error(obstacle)
                    _log.warning("%s: %s is left out: %s", node.where, title, obstacle)
                    reasons.append(f"On line {node.line}, {title} is left out: {obstacle}")
                else:
                    placed.append(self._place(node, placed))
                    ours |= set(placed[-1].layer.tops)
        if not placed:
            raise FormatError(
                f"{net.file} has no data layer to run with {state}. "
                + (" ".join(reasons) or "It has no `input`, and no `layer` without a bottom.")
            )
        return placed

    def _concerns_us(self, node: Node, ours: set[str | None]) -> bool:
        name, bottoms = text_of(node, "type"), {bottom.text for bottom in node.all("bottom")}
        if text_of(node, "name") in self.sources:
            return True
        if not bottoms:
            return name != "Parameter"  # That holds weights.
        kind = None if name == "Python" else TYPES.get(name)
        return kind is not None and (bottoms <= ours or issubclass(kind, BaseDataLayer))

    def _obstacle(self, node: Node) -> str | None:
        kind, feed = text_of(node, "type"), f"feed it with sources={{{text_of(node, 'name')!r}: pipeline}}."
        if text_of(node, "name") in self.sources:
            return None
        if kind not in TYPES:
            return (
                f"the type {kind!r} is none of Caffe's data layers ({', '.join(TYPES)}). "
                f"Supply it with register_layer, or {feed}"
            )
        if kind == "Python" and not self.allow_python:
            return (
                f"a Python layer imports what the file names. Pass allow_python=True to trust it, or {feed}"
            )
        return None

    def _place(self, node: Node, earlier: list[Placed]) -> Placed:
        fed = text_of(node, "name") in self.sources
        kind = PipelineLayer if fed else TYPES[text_of(node, "type")]
        node = node.only(*_WIRING) if fed else as_read(node)
        wiring = build(_Wiring, node.without(*_KNOWN, *kind.messages), name="layer", strict=self.strict)
        bottoms, taken = () if fed else wiring.bottom, {top for p in earlier for top in p.layer.tops}
        for top in wiring.top:
            if wiring.top.count(top) > 1 or (top in taken and top not in bottoms):
                raise node.error(f"its top {top!r} is made twice. Do the layers need include rules?")
        options: dict[str, Any] = vars(self.setting) | {
            "name": wiring.name,
            "tops": wiring.top,
            "phase": self.setting.phase if wiring.phase is None else wiring.phase,
            "seed": _seed_of(self.setting.seed, wiring.top),
            "device": self.device,
        }
        if fed:
            return Placed(PipelineLayer(self.sources[wiring.name], **options), bottoms)
        messages = {name: node.get(name) or Node(name, node.file, node.line) for name in kind.messages}
        if issubclass(kind, BasePrefetchingDataLayer) and (data_param := node.get("data_param")):
            options |= vars(build(_Depth, data_param.only("prefetch")))  # Caffe looks there for every type.
            messages["data_param"] = data_param.without("prefetch")
        for name, message in kind.messages.items():
            options[name] = build(message, messages[name], strict=self.strict)
        return Placed(kind(**options), bottoms)


def _may_run(node: Node, state: NetState) -> bool:
    try:
        return build(Rules, node.only("include", "exclude")).admit(state)
    except FormatError:  # A fork's rule.
        return True


def _seed_of(seed: int, tops: tuple[str, ...]) -> int:
    """Saved states depend on this. Tops, unlike names, always differ. 48 bits survive any JSON."""
    return int.from_bytes(hashlib.sha256(ascii([seed, *tops]).encode()).digest()[:6], "little")
