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
from .._weight import PackedWeight
from . import _model
from ._linear import Linear
from ._load_plan import LoadPlan, owner_of
from ._report import report_unpacked
from ._saving import prepare_for_saving
from ._scaled import ScaledActivation
from ._store import Store
from ._tensors import from_array


def load(
    model: Any,
    path: str | os.PathLike[str],
    *,
    device: object = None,
    ignore: Iterable[str] = (),
    progress: bool | None = None,
) -> Any:
    """Loads a whole quantised checkpoint into a model, in place, and returns the model.

    Each quantised layer becomes a `Linear`, with exactly its stored codes and scales. The other tensors are copied into
    the model's parameters and buffers, which keep their dtypes. If the checkpoint is refused, nothing has changed.

    Args:
        model: a torch.nn.Module with the checkpoint's names, or with those to which transformers maps them. Its
            parameters may be on the meta device.
        path: as in `kachel.load`.
        device: where the model ends up. By default all stays where it is, but goes from meta to the CPU.
        ignore: parts of the checkpoint that the model does not run, such as a draft head, in the form of `convert`'s
            skip.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    home = None if device is None else parse_device(device, TORCH.current_gpu)
    ignored = _model.parse_patterns("ignore", ignore)
    plan = LoadPlan(model, Checkpoint(path), ignored)
    # Only packing shows whether a layer's values are good, so all are packed before the first change.
    packed = {
        name: _pack_ahead(model.get_submodule(name), plan.layers[name], home)
        for name in _model.with_progress(list(plan.layers), "Loading", progress)
    }

    _load_in_place({model.get_submodule(name)._store: plan.layers[name] for name in plan.packed_already})
    for name, layer in plan.layers.items():
        if not isinstance(dense := model.get_submodule(name), Linear):
            weight = packed.pop(name) or _pack(dense, layer, home)
            _model.replace(model, {name: _model.packed_like(dense, weight)})
        if layer.activations is not None:
            model.get_submodule(name).activations = layer.activations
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


def _device_of(module: Any) -> int | None:
    """None for the meta device."""
    return None if str(module.weight.device) == "meta" else parse_device(module.weight.device, TORCH.current_gpu)


def _pack(module: Any, layer: Layer, home: int | None) -> PackedWeight:
    device = _device_of(module) if home is None else home
    return layer.pack(TORCH, CPU if device is None else device)


def _pack_ahead(module: Any, layer: Layer, home: int | None) -> PackedWeight | None:
    """None where it is packed again later: in place, or since a GPU may lack the room for two of every weight."""
    weight = _pack(module, layer, home)
    return None if isinstance(module, Linear) or _device_of(module) == weight._packed.device != CPU else weight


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
