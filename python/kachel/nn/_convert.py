"""Quantises the linear layers and the experts of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._devices import device_name, parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from .._pack_arguments import GroupSize, parse_activations, parse_flag, parse_format
from .._weight import PackedWeight, pack
from . import _model, _model_experts
from ._experts import Experts
from ._float_experts import WEIGHTS
from ._linear import Linear
from ._report import report_unpacked
from ._saving import prepare_for_saving
from ._tensors import aligned

Packer = Callable[..., PackedWeight]


def convert(
    model: Any,
    format: str,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    skip: Iterable[str] = (),
    device: object = None,
    progress: bool | None = None,
) -> Any:
    """Replaces each torch.nn.Linear and each Conv1D of transformers by a `Linear`, in place, and returns the model.

    Modules that use transformers' experts interface become `Experts`, packed one expert at a time.

    Layers that share a weight share the packed one. A layer whose weight is also used by something that is not
    converted, such as a language head that is tied to the embedding, stays as it is. A warning says what stays and why,
    if that is much of the model. A refusal changes nothing.

    Args:
        model: a torch.nn.Module. If it is itself such a layer, its replacement is returned.
        format: as in `kachel.pack`.
        group_size: as in `kachel.pack`.
        symmetric: as in `kachel.pack`.
        activations: "int8" or "fp8" packs the weights for those, and layers quantise inputs of many rows to them.
        skip: layers to leave, by any whole parts of their dotted names, as in "lm_head", "layers.0" or "*_proj".
        device: where each layer is packed, and the whole model ends up. By default all stays where it is.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    parse_format(format)
    parse_flag("symmetric", symmetric)
    parse_activations(activations)
    home = None if device is None else device_name(parse_device(device, TORCH.current_gpu))
    skipped = _model.parse_patterns("skip", skip)

    def packer(values: Any, gated: bool = False) -> PackedWeight:
        options: dict[str, Any] = {"group_size": group_size, "symmetric": symmetric, "activations": activations}
        return pack(aligned(values.to(home)), format, gated=gated, **options)

    ties = _names_by_weight(model, skipped)
    _check(model, ties, packer, moves=home is not None)
    # Only names are held, so that each float weight is freed as soon as its layer has been replaced.
    for names in _model.with_progress(ties, "Packing", progress):
        is_experts = _model_experts.uses_interface(model.get_submodule(names[0]))
        layers: dict[str, Any] = (_convert_experts if is_experts else _convert_tied)(model, names, packer)
        for layer in layers.values():
            layer.activations = activations
        if "" in layers:
            return layers[""].to(home)
        _model.replace(model, layers)
    if home is not None:
        model.to(home)
    prepare_for_saving(model)
    report_unpacked(model, lambda name: _why_left(model, name), skipped)
    return model


def _names_by_weight(model: Any, skip: list[str]) -> list[list[str]]:
    """The layers to convert. Those in one list share their weight."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not any(_model.matches(name, pattern) for name in modules):
            raise ValueError(f"skip has {pattern!r}, which matches no module: see the names in model.named_modules()")
    chosen = {
        name: weights
        for name, module in modules.items()
        if (weights := _weights_of(module)) and not (_model.matches_any(name, skip) or _needs_float32(model, module))
    }
    users: defaultdict[object, list[tuple[str, str]]] = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        module, _, attribute = key.rpartition(".")
        users[_model.identity(parameter)].append((module, attribute))
    ties: defaultdict[tuple[tuple[str, object], ...], list[str]] = defaultdict(list)
    for name, weights in chosen.items():
        ties[tuple((attribute, _model.identity(each)) for attribute, each in weights.items())].append(name)
    return [
        names
        for weights, names in ties.items()
        if all(users[weight] == [(name, attribute) for name in names] for attribute, weight in weights)
    ]


def _weights_of(module: Any) -> dict[str, Any]:
    """The parameters that converting it would pack, by their names."""
    if not _model.why_not_replaceable(module):
        return {"weight": module.weight}
    if not _model_experts.why_not_replaceable(module):
        names = map(_model_experts.layout_of(module).float_name, WEIGHTS)
        return {name: getattr(module, name) for name in names}
    return {}


def _needs_float32(model: Any, layer: Any) -> bool:
    """transformers keeps a layer of a 16-bit model in float32 where its results need that, as T5's overflow float16."""
    is_wide = any(weight.dtype is torch.float32 for weight in _weights_of(layer).values())
    return is_wide and getattr(model, "dtype", None) in (torch.float16, torch.bfloat16)


def _why_left(model: Any, name: str) -> str:
    if _needs_float32(model, model.get_submodule(name)):
        return "the model keeps the layer in float32"
    return "something that is not converted shares the weight"


def _check(model: Any, ties: list[list[str]], packer: Packer, moves: bool) -> None:
    """Raises whatever converting would, before anything has changed."""
    layers = {name: model.get_submodule(name) for names in ties for name in names}
    needed = {**dict(model.named_parameters()), **dict(model.named_buffers())} if moves else {}
    weights = [(name, weight) for name, layer in layers.items() for weight in _weights_of(layer).values()]
    for name, tensor in (*weights, *needed.items()):
        if tensor.is_meta:
            raise ValueError(
                f"{name or 'model'} is on the meta device, so it has no values: load them, or use kachel.nn.load"
            )
    for name, layer in layers.items():
        kind = _model_experts if _model_experts.uses_interface(layer) else _model
        kind.check_replaceable(name, layer, "change that after converting, or list the layer in skip")
    for name, layer in layers.items():
        if not _model_experts.uses_interface(layer):
            _check_values(name or "model", _model.dense_weight(layer), packer)
            continue
        for attribute, weight in _weights_of(layer).items():
            matrices = _model_experts.layout_of(layer).as_rows(weight.detach())
            _check_values(f"{name}.{attribute}".removeprefix("."), matrices, packer)


def _check_values(name: str, values: Any, packer: Packer) -> None:
    """Whether a weight can be packed depends on its type, its K and its extremes, so two rows stand in for it."""
    if values.ndim >= 2 and values.numel() and values.dtype in (torch.float32, torch.float16, torch.bfloat16):
        extremes = torch.stack([values.amin(), values.amax()])  # NaN if any value is
        try:
            packer(extremes[:, None].expand(2, values.shape[-1]))
            return
        except ValueError:
            pass  # the whole weight gives the message with the right element
    matrices = {f"{name}[{e}]": each for e, each in enumerate(values)} if values.ndim == 3 else {name: values}
    for where, matrix in matrices.items():
        try:
            packer(matrix)
        except ValueError as error:
            raise ValueError(f"{where} cannot be packed: {error}") from error


def _convert_experts(model: Any, names: list[str], packer: Packer) -> dict[str, Experts]:
    first = model.get_submodule(names[0])
    layout, tensors = _model_experts.layout_of(first), _model_experts.float_tensors(first)
    w1, w2 = (_model_experts.pack_experts(layout, name, tensors[name], packer) for name in WEIGHTS)
    return _model_experts.tied_like(model, names, w1, w2)


def _convert_tied(model: Any, names: list[str], packer: Packer) -> dict[str, Linear]:
    first_by_view: dict[object, Linear] = {}
    by_module: dict[Any, Linear] = {}
    for dense in dict.fromkeys(map(model.get_submodule, names)):
        values = _model.dense_weight(dense)
        if first := first_by_view.get(view := (values.shape, values.stride(), values.dtype, _model.is_conv1d(dense))):
            by_module[dense] = _model.packed_like(dense, first.weight, first._store)
        else:
            by_module[dense] = first_by_view[view] = _model.packed_like(dense, packer(values))
    return {name: by_module[model.get_submodule(name)] for name in names}
