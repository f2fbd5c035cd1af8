"""Fills a model from a quantised checkpoint."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._checkpoints._checkpoint import Checkpoint
from .._checkpoints._layer import Layer
from .._checkpoints._tensor import Tensor
from .._devices import CPU, device_name, parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from . import _model
from ._linear import Linear
from ._report import report_unpacked
from ._tensors import from_array

# Scales for activations and caches that stay unquantised here, and constants that models now compute.
_NOT_NEEDED = re.compile(
    r"\.((input|output)_(global_scale|scale|zero_point)|(q|k|v|kv)_(scale|zero_point)"
    r"|rotary_emb\.inv_freq|attn\.(masked_)?bias)$"
)
_OTHER_MODEL = "use the checkpoint's own model"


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
    the model's parameters and buffers, which keep their dtypes. All names and shapes are checked before any change.

    Args:
        model: a torch.nn.Module with the checkpoint's names. Its parameters may be on the meta device.
        path: as in `kachel.load`.
        device: where the model ends up. By default all stays where it is, but goes from meta to the CPU.
        ignore: what the checkpoint has beyond the model, in the form of `convert`'s skip.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    home = None if device is None else parse_device(device, TORCH.current_gpu)
    ignored = _model.parse_patterns("ignore", ignore)
    checkpoint = Checkpoint(path)
    layers, tensors = _without(checkpoint.layers, ignored), _without(checkpoint.other_tensors, ignored)
    _check_layers(model, layers, str(checkpoint.file))
    new_biases = _take_unexpected_biases(model, layers, tensors)
    copies = _plan_copies(model, layers, tensors, str(checkpoint.file))

    for layer in _model.with_progress(list(layers.values()), "Loading", progress):
        _load_layer(model, layer, home)
    for name, bias in new_biases.items():
        module = model.get_submodule(name)
        module.bias = torch.nn.Parameter(bias.to(module.weight.device), requires_grad=False)
    for tensor, names in copies:
        _copy(model, tensor, names, CPU if home is None else home)
    report_unpacked(model, lambda _: "the checkpoint holds the layer unquantised", [])
    return model if home is None else model.to(device_name(home))


def _without(stored: Mapping[str, _model.Item], patterns: list[str]) -> dict[str, _model.Item]:
    return {name: each for name, each in stored.items() if not any(_model.matches(name, one) for one in patterns)}


def _check_layers(model: Any, layers: Mapping[str, Layer], origin: str) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        module, where = modules.get(name) if name else None, f"{layer.origin}: layer {name}"
        if len(layer.shape) != 2:
            raise ValueError(f"{where} holds experts, which no module here takes: use kachel.load and grouped_linear")
        if module is None:
            raise ValueError(f"{where} is not in the model: {_OTHER_MODEL}, or list the layer in ignore")
        if not isinstance(module, Linear):
            if not (isinstance(module, torch.nn.Linear) or _model.is_conv1d(module)):
                raise ValueError(f"{where} is a {type(module).__name__} in the model, and must be a torch.nn.Linear")
            _model.check_replaceable(where, module, "load into a model whose layer is a plain torch.nn.Linear")
        shape = tuple(module.weight.shape if isinstance(module, Linear) else _model.dense_weight(module).shape)
        if shape != layer.shape:
            raise ValueError(f"{where} has the shape {layer.shape}, and in the model {shape}: {_OTHER_MODEL}")
    if unfilled := [name for name, module in modules.items() if isinstance(module, Linear) and name not in layers]:
        raise ValueError(f"{origin} has no codes for {_some(unfilled)}, packed in the model: load before converting")


def _take_unexpected_biases(model: Any, layers: Mapping[str, Layer], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Some tools store a bias for every layer that they quantise. Those that are all zero are dropped."""
    biases = {}
    for name, layer in layers.items():
        if model.get_submodule(name).bias is None and (bias := tensors.pop(f"{name}.bias", None)):
            if bias.shape != layer.shape[:1]:
                raise bias.error(f"has the shape {bias.shape}, and its layer calls for {layer.shape[:1]}")
            biases[name] = from_array(bias.read())
    return {name: bias for name, bias in biases.items() if bias.any()}


def _plan_copies(
    model: Any, layers: Mapping[str, Layer], tensors: Mapping[str, Tensor], origin: str
) -> list[tuple[Tensor, list[str]]]:
    """Each stored tensor that the model needs, and its names there, which are several if it is tied."""
    replaced = {f"{name}.weight" for name in layers}
    everything = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    held = {name: tensor for name, tensor in everything if name not in replaced}
    aliases: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in held.items():
        aliases[id(tensor)].append(name)
    copies, missing = [], []
    for names in aliases.values():
        if stored := [tensors[name] for name in names if name in tensors]:
            _check_stored(stored, tuple(held[names[0]].shape))
            copies.append((stored[0], names))
        elif _is_persistent(model, names[0]):
            missing.append(names[0])
        elif held[names[0]].is_meta:
            raise ValueError(
                f"{names[0]} is a buffer on the meta device, and checkpoints do not hold it: build the model with "
                "real buffers, as accelerate.init_empty_weights() does"
            )
    if missing:
        raise ValueError(f"{origin} lacks {_some(missing)}: {_OTHER_MODEL}, with its weights tied if they should be")
    if extra := [name for name in tensors if name not in held and not _NOT_NEEDED.search(name)]:
        raise ValueError(f"{origin} has {_some(extra)}, which the model lacks: if that is right, list them in ignore")
    return copies


def _check_stored(tied: list[Tensor], shape: tuple[int, ...]) -> None:
    for tensor in tied:
        if tensor.shape != shape:
            raise tensor.error(f"has the shape {tensor.shape}, and in the model {shape}: {_OTHER_MODEL}")
    first, *others = tied
    for other in others:
        pieces = zip(first.pieces(1), other.pieces(1), strict=False)
        if first.dtype != other.dtype or not all(np.array_equal(a, b) for (_, a), (_, b) in pieces):
            raise other.error(f"differs from {first.name}, to which the model ties it: untie them")


def _load_layer(model: Any, layer: Layer, device: int | None) -> None:
    module = model.get_submodule(layer.name)
    if isinstance(module, Linear):
        module._store.load(layer)
        return
    if device is None:
        device = CPU if module.weight.is_meta else parse_device(module.weight.device, TORCH.current_gpu)
    _model.replace(model, {layer.name: _model.packed_like(module, layer.pack(TORCH, device))})


def _copy(model: Any, tensor: Tensor, names: list[str], device_after_meta: int) -> None:
    target, values = getattr(*_owner(model, names[0])), from_array(tensor.read())
    if not target.is_meta:
        with torch.no_grad():
            target.copy_(values)
        return
    values = values.to(device_name(device_after_meta), target.dtype)
    if isinstance(target, torch.nn.Parameter):
        values = torch.nn.Parameter(values, target.requires_grad)
    for name in names:
        setattr(*_owner(model, name), values)


def _owner(model: Any, name: str) -> tuple[Any, str]:
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def _is_persistent(model: Any, name: str) -> bool:
    module, attribute = _owner(model, name)
    return attribute not in module._non_persistent_buffers_set


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
