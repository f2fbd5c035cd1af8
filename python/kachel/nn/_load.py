"""Fills a model from a quantised checkpoint."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import torch

from .._checkpoints._checkpoint import Checkpoint
from .._checkpoints._layer import Layer
from .._checkpoints._tensor import Tensor
from .._devices import CPU, device_name, parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from .._pack_arguments import parse_activations
from .._weight import PackedWeight
from . import _load_activations, _model, _model_experts
from ._experts import Experts
from ._float_experts import WEIGHTS
from ._linear import Linear
from ._load_plan import LoadPlan, owner_of
from ._report import report_unpacked
from ._saving import prepare_for_saving
from ._scaled import ScaledActivation, set_input_scales
from ._store import Store
from ._tensors import from_array


def load(
    model: Any,
    path: str | os.PathLike[str],
    *,
    activations: str | None = None,
    device: object = None,
    ignore: Iterable[str] = (),
    progress: bool | None = None,
) -> Any:
    """Loads a whole quantised checkpoint into a model, in place, and returns the model.

    Each quantised layer becomes a `Linear`, and each set of experts an `Experts`, with exactly the stored codes and
    scales. The other tensors are copied into the model's parameters and buffers, which keep their dtypes. If the
    checkpoint is refused, nothing has changed.

    Args:
        model: a torch.nn.Module with the checkpoint's names, or with those to which transformers maps them. Its
            parameters may be on the meta device.
        path: as in `kachel.load`.
        activations: as in `convert`. A linear layer takes the checkpoint's static scale for them, if it has one.
        device: where the model ends up. By default all stays where it is, but goes from meta to the CPU.
        ignore: parts of the checkpoint that the model does not run, such as a draft head, in the form of `convert`'s
            skip.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    home = None if device is None else parse_device(device, TORCH.current_gpu)
    ignored = _model.parse_patterns("ignore", ignore)
    parse_activations(activations)
    plan = LoadPlan(model, Checkpoint(path), ignored, activations)
    weights = {(name, "weight"): _Weight(model, name, "weight", layer, home) for name, layer in plan.layers.items()}
    for stored, (name, *_) in plan.experts:
        weights |= {(name, part): _Weight(model, name, part, stored.weights[part], home) for part in WEIGHTS}
    # Only packing shows whether a layer's values are good, so all are packed before the first change.
    for weight in _model.with_progress(list(weights.values()), "Loading", progress):
        weight.pack_ahead()
    for name in plan.packed_already:
        model.get_submodule(name)._check_can_take(weights[name, "weight"].layer)

    _load_in_place({each.store: each.layer for each in weights.values() if each.store is not None})
    for name in plan.layers:
        if not isinstance(dense := model.get_submodule(name), Linear):
            _model.replace(model, {name: _model.packed_like(dense, weights[name, "weight"].take())})
        model.get_submodule(name)._take_activations(weights[name, "weight"].layer)
        set_input_scales(model.get_submodule(name), plan.input_scales.get(name))
    for stored, names in plan.experts:
        _replace_experts(model, names, [weights[names[0], part] for part in WEIGHTS])
        for name in names:
            model.get_submodule(name)._take_activations(stored.weights["w1"])
            for part, bias in stored.biases.items():
                _copy(model, bias, [f"{name}.{part}"], CPU if home is None else home)
    for name, bias in plan.new_biases.items():
        module = model.get_submodule(name)
        module.bias = torch.nn.Parameter(bias.to(module.weight.device), requires_grad=False)
    for tensor, names in plan.copies:
        _copy(model, tensor, names, CPU if home is None else home)
    for name, (scales, next_layer) in plan.activation_scales.items():
        parent, child = owner_of(model, name)
        scaled = ScaledActivation(getattr(parent, child), scales.to(model.get_submodule(next_layer).weight.device))
        setattr(parent, child, scaled.train(parent.training))
    prepare_for_saving(model)
    if home is not None:
        model.to(device_name(home))
    report_unpacked(model, lambda _: "the checkpoint holds the layer unquantised", [])
    return model


class _Weight:
    """A stored layer on its way into a module. It does not hold the module, whose float weight is to be freed."""

    def __init__(self, model: Any, name: str, part: str, layer: Layer, home: int | None) -> None:
        module = model.get_submodule(name)
        self.layer = layer
        self.store: Store | None = None  # that of a module which is packed already
        if isinstance(module, Linear | Experts):
            self.store = module._store if isinstance(module, Linear) else module._stores[WEIGHTS.index(part)]
            old = self.store.memory
        else:
            old = _model_experts.float_tensors(module)[part] if part in WEIGHTS else module.weight
        self._old_device = None if old.is_meta else parse_device(old.device, TORCH.current_gpu)
        self._device = next(each for each in (home, self._old_device, CPU) if each is not None)
        self._replaces_memory = self._old_device == self._device != CPU and any(old.stride())
        self._packed: PackedWeight | None = None

    def pack_ahead(self) -> None:
        """It is packed again later if that is in place, or since a GPU may lack the room for two of every weight."""
        packed = self.take()
        _load_activations.check_kernel(self.layer, packed)
        if not _load_activations.scale_suits(self.layer, packed):
            self.layer = dataclasses.replace(self.layer, static_scale=None)
        if self.store is None and not self._replaces_memory:
            self._packed = packed

    def take(self) -> PackedWeight:
        packed, self._packed = self._packed, None
        return packed or self.layer.pack(TORCH, self._device)


def _replace_experts(model: Any, names: list[str], weights: list[_Weight]) -> None:
    if weights[0].store is None:
        w1, w2 = (each.take() for each in weights)
        _model.replace(model, _model_experts.tied_like(model, names, w1, w2))


def _load_in_place(layers: dict[Store, Layer]) -> None:
    """Only a weight that a CUDA graph has captured can still refuse good values. So those go first, and can go back."""
    earlier: list[tuple[Store, Layer]] = []
    try:
        for store, layer in layers.items():
            if store.is_captured:
                old = store.weight._plain()
                store.load(layer)
                earlier.append((store, dataclasses.replace(layer, read=lambda old=old: old)))  # type: ignore[misc]
    except ValueError:
        for store, layer in earlier:
            store.load(layer)
        raise
    for store, layer in layers.items():
        if not store.is_captured:
            store.load(layer)


def _copy(model: Any, tensor: Tensor, names: list[str], device_after_meta: int) -> None:
    target, values = getattr(*owner_of(model, names[0])), from_array(tensor.read())
    if not target.is_meta:
        # A model that was made in inference mode can be written only there, and any other can be too.
        with torch.inference_mode():
            target.copy_(values)
        return
    values = values.to(device_name(device_after_meta), target.dtype)
    if isinstance(target, torch.nn.Parameter):
        values = torch.nn.Parameter(values, target.requires_grad)
    for name in names:
        setattr(*owner_of(model, name), values)
