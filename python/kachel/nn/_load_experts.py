"""Matches a checkpoint's quantised experts with a model's. Nothing is changed."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._checkpoints._layer import FLOATS, Layer
from .._checkpoints._tensor import Tensor
from . import _model, _model_experts
from ._assembly import Assembly
from ._experts import Experts
from ._float_experts import BIAS_OF, WEIGHTS, FloatLayout
from ._renaming import Contents
from ._tensors import as_stored, from_array

# Tools that quantise only linear layers first split the experts into such, also where the model's files never do.
_SPLIT = re.compile(r"(.*)\.(\d{1,9})\.(gate_proj|up_proj|gate_up_proj|down_proj)")


@dataclasses.dataclass
class StoredExperts:
    """Both are by the names in `Experts`, and have a gate's rows first."""

    weights: dict[str, Layer]
    biases: dict[str, Tensor]


def experts_in(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are packed, or may be."""
    return {
        name: module
        for name, module in modules.items()
        if name and (isinstance(module, Experts) or not _model_experts.why_not_replaceable(module))
    }


def places_of(name: str, module: Any) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that can fill the module: its float ones, and those of an `Experts`."""
    layout, places = _model_experts.layout_of(module), {}
    for part, shape in _model_experts.shapes_of(module).items():
        places[f"{name}.{layout.float_name(part)}"] = layout.float_shape(shape)
        places[f"{name}.{part}.weight" if part in WEIGHTS else f"{name}.{part}"] = shape
    return places


def take_experts(
    experts: Mapping[str, Any], contents: Contents, rename: Callable[[str], str]
) -> dict[str, StoredExperts]:
    """Takes what belongs to quantised experts out of the contents. `rename` gives the model's name for a file's."""
    split: defaultdict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for key in contents.layers:
        if match := _SPLIT.fullmatch(key):
            split[rename(f"{match[1]}.down_proj").removesuffix(".down_proj")][int(match[2]), match[3]] = key
    taken = {name: _Taker(name, module, contents, split[name]).take() for name, module in experts.items()}
    return {name: stored for name, stored in taken.items() if stored is not None}


class _Taker:
    def __init__(self, name: str, module: Any, contents: Contents, split: dict[tuple[int, str], str]) -> None:
        self._name, self._module, self._contents, self._split = name, module, contents, split
        self._layout: FloatLayout = _model_experts.layout_of(module)
        self._shapes = _model_experts.shapes_of(module)
        self._stored = StoredExperts({}, {})

    def take(self) -> StoredExperts | None:
        for part in WEIGHTS:
            self._take_weight(part)
        if not self._stored.weights:
            return None
        first = next(iter(self._stored.weights.values()))
        where = f"{first.origin}: layer {first.name}"
        if not isinstance(self._module, Experts):
            _model_experts.check_replaceable(where, self._module, "change the model's layers only after loading")
        for part in WEIGHTS:
            self._check_weight(part, where)
            self._take_bias(BIAS_OF[part], where)
        return self._stored

    def _take_weight(self, part: str) -> None:
        gated = self._layout.gated and part == "w1"
        if layer := self._contents.layers.pop(f"{self._name}.{part}", None):
            if layer.gated != gated:
                raise ValueError(f"{layer.origin}: layer {layer.name} is {'not ' * gated}gated, unlike the model's")
            self._stored.weights[part] = layer
        elif assembly := self._in_float_order(part) or self._from_split(part):
            self._stored.weights[part] = assembly.layer(gated)
            self._take_split_biases(BIAS_OF[part], assembly)

    def _in_float_order(self, part: str) -> Assembly | None:
        key = f"{self._name}.{self._layout.float_name(part)}"
        assembly = self._contents.experts.pop(key, None)
        if assembly is None and key in self._contents.layers and len(self._contents.layers[key].shape) == 3:
            layer = self._contents.layers.pop(key).oriented(self._shapes[part], self._layout.transposed)
            assembly = Assembly.of_stacked(layer)
        return None if assembly is None else self._gate_first(part, assembly)

    def _from_split(self, part: str) -> Assembly | None:
        kinds = ["down_proj"] if part == "w2" else ["gate_proj", "up_proj"] if self._layout.gated else ["up_proj"]
        if is_fused := part == "w1" and (0, "gate_up_proj") in self._split:
            kinds = ["gate_up_proj"]
        experts, n, _ = self._shapes[part]
        keys = {(expert, kind): self._split.get((expert, kind)) for expert in range(experts) for kind in kinds}
        sources = [self._contents.layers.pop(key) for key in keys.values() if key is not None]
        if not sources:
            return None
        assembly = Assembly(sources, np.arange(experts * n).reshape(experts, n))
        if missing := [f"{expert}.{kind}" for (expert, kind), key in keys.items() if key is None]:
            raise assembly.error(f"is quantised, and {_model.some(missing)} of the same experts is not, or is missing")
        if any(each.shape[:-1] != (n // len(kinds),) for each in sources):
            raise assembly.error(f"should each have {n // len(kinds)} rows: {_model.OTHER_MODEL}")
        return self._gate_first(part, assembly) if is_fused else assembly

    def _gate_first(self, part: str, assembly: Assembly) -> Assembly:
        """Of one whose rows are in the order of the model's float tensor."""
        return Assembly(assembly.sources, self._layout.gate_first(part, torch.from_numpy(assembly.rows), -1).numpy())

    def _take_split_biases(self, name: str, assembly: Assembly) -> None:
        """Some tools store a bias for every layer that they quantise. Those that are all zero are dropped."""
        found = [self._contents.tensors.pop(f"{each.name}.bias", None) for each in assembly.sources]
        for bias, layer in zip(found, assembly.sources, strict=True):
            if bias is None and any(found):
                raise ValueError(f"{layer.origin}: layer {layer.name} has no bias, and other experts have")
            if bias is not None and (bias.shape != layer.shape[:-1] or bias.dtype not in FLOATS):
                raise bias.error(f"is {bias.dtype} of {bias.shape}, and must be floats of {layer.shape[:-1]}")
        if biases := [bias for bias in found if bias is not None]:
            values = torch.cat([from_array(bias.read()).flatten() for bias in biases])[torch.from_numpy(assembly.rows)]
            if name in self._shapes:
                self._stored.biases[name] = as_stored(biases[0].name, biases[0].origin, values)
            elif values.any():
                raise biases[0].error(f"is a bias of experts that have none in the model: {_model.OTHER_MODEL}")

    def _check_weight(self, part: str, where: str) -> None:
        if (layer := self._stored.weights.get(part)) is None:
            other = f"{self._name}.{self._layout.float_name(part)}"
            raise ValueError(f"{where} is quantised, and {other} is not, or is missing: experts need both packed")
        if layer.shape != self._shapes[part]:
            raise ValueError(
                f"{layer.origin}: layer {layer.name} gives experts of the shape {layer.shape}, and the model has "
                f"{self._shapes[part]}: {_model.OTHER_MODEL}"
            )

    def _take_bias(self, name: str, where: str) -> None:
        if name not in self._shapes or name in self._stored.biases:
            return
        float_key, tensors = f"{self._name}.{self._layout.float_name(name)}", self._contents.tensors
        own = tensors.pop(f"{self._name}.{name}", None)
        if (bias := own or tensors.pop(float_key, None)) is None:
            raise ValueError(f"{where} lacks its bias, {float_key}: {_model.OTHER_MODEL}")
        if bias.shape != self._shapes[name]:
            raise bias.error(f"has the shape {bias.shape}, and in the model {self._shapes[name]}: {_model.OTHER_MODEL}")
        values = from_array(bias.read())
        values = values if own else self._layout.gate_first(name, values, -1)
        self._stored.biases[name] = as_stored(bias.name, bias.origin, values)
