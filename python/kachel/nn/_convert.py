"""Quantises the linear layers of a model."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .._devices import device_name, parse_device
from .._frameworks._torch import FRAMEWORK as TORCH
from .._pack_arguments import GroupSize, parse_format
from .._weight import pack
from . import _model
from ._linear import Linear


def convert(
    model: Any,
    format: str,
    *,
    group_size: GroupSize | None = None,
    skip: Iterable[str] = (),
    device: object = None,
    progress: bool | None = None,
) -> Any:
    """Replaces each torch.nn.Linear and each Conv1D of transformers by a `Linear`, in place, and returns the model.

    Layers that share a weight share the packed one. A layer whose weight is also used by something that is not
    converted, such as a language head that is tied to the embedding, stays as it is.

    Args:
        model: a torch.nn.Module. If it is itself such a layer, its replacement is returned.
        format: as in `kachel.pack`.
        group_size: as in `kachel.pack`.
        skip: layers to leave, by any whole parts of their dotted names, as in "lm_head", "layers.0" or "*_proj".
        device: where each layer is packed, and the whole model ends up. By default all stays where it is.
        progress: whether to show a progress bar. By default only on a terminal.
    """
    _model.check_model(model)
    parse_format(format)
    home = None if device is None else device_name(parse_device(device, TORCH.current_gpu))
    ties = _names_by_weight(model, _model.parse_patterns("skip", skip))
    # Only names are held, so that each float weight is freed as soon as its layer has been replaced.
    for names in _model.with_progress(ties, "Packing", progress):
        for name, layer in _convert_tied(model, names, format, group_size, home).items():
            if not name:
                return layer.to(home)
            _model.replace(model, name, layer)
    return model if home is None else model.to(home)


def _names_by_weight(model: Any, skip: list[str]) -> list[list[str]]:
    """The layers to convert. Those in one list share their weight."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not any(_model.matches(name, pattern) for name in modules):
            raise ValueError(f"skip has {pattern!r}, which matches no module: see the names in model.named_modules()")
    chosen = {
        name
        for name, module in modules.items()
        if _model.is_dense(module) and not any(_model.matches(name, pattern) for pattern in skip)
    }
    users: defaultdict[object, list[tuple[str, str]]] = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        module, _, attribute = key.rpartition(".")
        users[_identity(parameter)].append((module, attribute))
    ties = [
        [module for module, _ in uses]
        for uses in users.values()
        if all(module in chosen and attribute == "weight" for module, attribute in uses)
    ]
    for name in (name for names in ties for name in names):
        _model.refuse_hooks(name, modules[name])
        if modules[name].weight.is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values: load them, or use kachel.nn.load")
    return ties


def _identity(parameter: Any) -> object:
    """Two parameters may be tied through their memory alone."""
    return (parameter.device, parameter.data_ptr() or id(parameter))


def _convert_tied(
    model: Any, names: list[str], format: str, group_size: GroupSize | None, device: str | None
) -> dict[str, Linear]:
    first_by_view: dict[object, Linear] = {}
    by_module: dict[Any, Linear] = {}
    for name in names:
        dense = model.get_submodule(name)
        if dense in by_module:
            continue
        values = _model.dense_weight(dense)
        if first := first_by_view.get(view := (values.shape, values.stride(), values.dtype)):
            by_module[dense] = _model.packed_like(dense, first.weight, first._store)
            continue
        try:
            weight = pack(values.to(device), format, group_size=group_size)
        except ValueError as error:
            raise ValueError(f"{name or 'model'} cannot be packed: {error}") from error
        by_module[dense] = first_by_view[view] = _model.packed_like(dense, weight)
    return {name: by_module[model.get_submodule(name)] for name in names}
