"""Choosing the active data layers of a prototxt, and building them."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace import FormatError, Pipeline
from headrace.caffe.errors import error_prefix
from headrace.caffe.layer import TYPES, Layer
from headrace.caffe.layers.base import BaseDataLayer, BasePrefetchingDataLayer
from headrace.caffe.layers.custom import PipelineLayer
from headrace.caffe.parameters import Phase, Positive, Settings, build
from headrace.caffe.prototxt import Node, layers_of, text_of, with_caffe_defaults

_log = logging.getLogger("headrace")

_WIRING = ("name", "top", "bottom", "phase")
_KINDS_OF_PARAM = """accuracy argmax batch_norm bias concat contrastive_loss convolution crop data dropout
    dummy_data eltwise elu embed exp flatten hdf5_data hdf5_output hinge_loss image_data infogain_loss
    inner_product input log loss lrn memory_data mvn parameter pooling power prelu python recurrent reduction
    relu reshape scale sigmoid slice softmax spp tanh threshold tile transform window_data"""
# The fields that Caffe allows in any layer. They are accepted even where the layer's type ignores them.
_CAFFE_FIELDS = (
    *("type", "include", "exclude", "loss_weight", "param", "blobs", "propagate_down"),
    *("blobs_lr", "weight_decay", "blob_share_mode"),
    *(f"{kind}_param" for kind in _KINDS_OF_PARAM.split()),
)


@dataclass(frozen=True)
class NetState:
    """What a layer's `include` and `exclude` rules are tested against."""

    phase: Phase = Phase.TEST
    level: int = 0
    stage: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"phase {self.phase.name}, stages {list(self.stage)} and level {self.level}"


@dataclass(frozen=True)
class NetStateRule:
    """One `include` or `exclude` rule. A state must meet all of its conditions."""

    phase: Phase | None = None
    min_level: int | None = None
    max_level: int | None = None
    stage: tuple[str, ...] = ()
    not_stage: tuple[str, ...] = ()

    def holds(self, state: NetState) -> bool:
        return (
            self.phase in (None, state.phase)
            and (self.min_level is None or state.level >= self.min_level)
            and (self.max_level is None or state.level <= self.max_level)
            and set(self.stage) <= set(state.stage)
            and set(self.not_stage).isdisjoint(state.stage)
        )

    def __str__(self) -> str:
        values = vars(self) | {"phase": self.phase is not None and self.phase.name, "stage": [*self.stage]}
        given = [name for name, value in vars(self).items() if value not in (None, ())]
        return " and ".join(f"{name} {values[name]}" for name in given) or "any state"


@dataclass(frozen=True)
class Rules:
    """All the rules of one layer. A layer with none always runs."""

    include: tuple[NetStateRule, ...] = ()
    exclude: tuple[NetStateRule, ...] = ()

    def __post_init__(self) -> None:
        if self.include and self.exclude:
            raise ValueError("it has both include and exclude rules. Keep one kind.")

    def admits(self, state: NetState) -> bool:
        return any(rule.holds(state) for rule in self.include or self.exclude) == bool(self.include)

    def __str__(self) -> str:
        verb = "needs" if self.include else "excludes"
        return f"{verb} {', or '.join(map(str, self.include or self.exclude))}"


@dataclass(frozen=True)
class _Wiring:
    name: str = ""
    top: tuple[str, ...] = ()
    bottom: tuple[str, ...] = ()
    phase: Phase | None = None


@dataclass(frozen=True)
class _Prefetch:
    prefetch: Positive = 4


class WiredLayer(NamedTuple):
    """A layer, and the names of its bottom blobs."""

    layer: Layer
    bottoms: tuple[str, ...]


@dataclass(frozen=True)
class Assembly:
    """The arguments of a Net that decide which layers run, and how they are built."""

    settings: Settings
    state: NetState
    device: str
    sources: Mapping[str, Pipeline]
    strict: bool
    allow_python: bool

    def layers(self, net: Node) -> list[WiredLayer]:
        """The layers to run, in order. They have not opened their data yet."""
        nodes, state = layers_of(net), self.state
        if unknown := self.sources.keys() - {text_of(node, "name") for node in nodes}:
            names = [text_of(node, "name") for node in nodes if not node.all("bottom")]
            raise ValueError(f"sources names the layer {min(unknown)!r}, but the data layers are {names}")
        if own := net.get("state"):
            state = replace(state, stage=build(NetState, own, strict=self.strict).stage + state.stage)
        wired: list[WiredLayer] = []
        reasons: list[str] = []
        data_blobs: set[str | None] = set()  # Tops of data layers that no skipped layer has overwritten.
        for node in nodes:
            title = f"layer {text_of(node, 'name')!r}"
            if not self._is_data_layer(node, data_blobs):
                if data_blobs & (tops := {top.text for top in node.all("top")}) and _may_run(node, state):
                    data_blobs -= tops
                continue
            with error_prefix(title):
                rules = build(Rules, node.only("include", "exclude"), strict=self.strict)
                if not rules.admits(state):
                    reasons.append(f"On line {node.line}, {title} {rules}.")
                elif problem := self._why_not_runnable(node):
                    if self.strict:
                        raise node.error(problem)
                    _log.warning("%s: %s is left out: %s", node.where, title, problem)
                    reasons.append(f"On line {node.line}, {title} is left out: {problem}")
                else:
                    wired.append(self._build_layer(node, wired))
                    data_blobs |= set(wired[-1].layer.tops)
        if not wired:
            raise FormatError(
                f"{net.file} has no data layer to run with {state}. "
                + (" ".join(reasons) or "It has no `input`, and no `layer` without a bottom.")
            )
        return wired

    def _is_data_layer(self, node: Node, data_blobs: set[str | None]) -> bool:
        """Whether the layer produces data, or has a registered type and reads only `data_blobs`."""
        name, bottoms = text_of(node, "type"), {bottom.text for bottom in node.all("bottom")}
        if text_of(node, "name") in self.sources:
            return True
        if not bottoms:
            return name != "Parameter"  # A Parameter layer has no bottom, but holds weights.
        kind = None if name == "Python" else TYPES.get(name)
        return kind is not None and (bottoms <= data_blobs or issubclass(kind, BaseDataLayer))

    def _why_not_runnable(self, node: Node) -> str | None:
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

    def _build_layer(self, node: Node, earlier: list[WiredLayer]) -> WiredLayer:
        replaced = text_of(node, "name") in self.sources
        kind = PipelineLayer if replaced else TYPES[text_of(node, "type")]
        node = node.only(*_WIRING) if replaced else with_caffe_defaults(node)
        wiring = build(
            _Wiring, node.without(*_CAFFE_FIELDS, *kind.messages), name="layer", strict=self.strict
        )
        bottoms, taken = () if replaced else wiring.bottom, {top for p in earlier for top in p.layer.tops}
        for top in wiring.top:
            if wiring.top.count(top) > 1 or (top in taken and top not in bottoms):
                raise node.error(f"its top {top!r} is made twice. Do the layers need include rules?")
        options: dict[str, Any] = vars(self.settings) | {
            "name": wiring.name,
            "tops": wiring.top,
            "phase": self.settings.phase if wiring.phase is None else wiring.phase,
            "seed": _seed_of(self.settings.seed, wiring.top),
            "device": self.device,
        }
        if replaced:
            return WiredLayer(PipelineLayer(self.sources[wiring.name], **options), bottoms)
        messages = {name: node.get(name) or Node(name, node.file, node.line) for name in kind.messages}
        if issubclass(kind, BasePrefetchingDataLayer) and (data_param := node.get("data_param")):
            # Caffe reads `data_param.prefetch` for every type of layer.
            options |= vars(build(_Prefetch, data_param.only("prefetch")))
            messages["data_param"] = data_param.without("prefetch")
        for name, message in kind.messages.items():
            options[name] = build(message, messages[name], strict=self.strict)
        return WiredLayer(kind(**options), bottoms)


def _may_run(node: Node, state: NetState) -> bool:
    try:
        return build(Rules, node.only("include", "exclude")).admits(state)
    except FormatError:  # The rule has a field from a fork of Caffe, so assume that the layer runs.
        return True


def _seed_of(seed: int, tops: tuple[str, ...]) -> int:
    """A layer's own seed. Saved states depend on this formula.

    It hashes the tops because two layers may share a name. It has 48 bits so that any JSON reader keeps it.
    """
    return int.from_bytes(hashlib.sha256(ascii([seed, *tops]).encode()).digest()[:6], "little")
