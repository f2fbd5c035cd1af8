"""Keeps what transformers' save_pretrained writes true, once a model has packed layers."""

import copy
from typing import Any

from .._checkpoints import _stored
from ._experts import Experts
from ._float_experts import WEIGHTS
from ._linear import Linear
from ._renaming import has_mapping

QUANT_METHOD = "kachel"


def prepare_for_saving(model: Any) -> None:
    for module in _outermost_models(model):
        _name_scheme(module)
    for module in model.modules():
        if has_mapping(module):
            _keep_layers_whole(module)


def _outermost_models(module: Any) -> list[Any]:
    if has_mapping(module):
        return [module]
    return [model for child in module.children() for model in _outermost_models(child)]


def _name_scheme(model: Any) -> None:
    """With another tool's quantization_config, from_pretrained would build that tool's layers, and leave them empty."""
    from ..integrations import transformers  # noqa: F401, so that from_pretrained knows the name

    # The caller's config may yet serve for the checkpoint itself. One memo keeps the modules' configs shared.
    memo: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, memo)
    for config in (each for module in model.modules() if has_mapping(module) for each in configs_of(module.config)):
        vars(config).pop("quantization_config", None)
    if any(isinstance(module, Linear | Experts) for module in model.modules()):
        model.config.quantization_config = {"quant_method": QUANT_METHOD}


def configs_of(config: Any) -> tuple[Any, Any]:
    """Those in which transformers looks for a quantization_config."""
    return config, config.get_text_config(decoder=True)


def _keep_layers_whole(model: Any) -> None:
    """Some converters would concatenate or permute a packed layer's tensors as if they were one float weight."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, WeightConverter

    names = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Linear)]
    keys = [f"{name}.{part}" for name in names for part in ("weight", _stored.DESCRIPTION)]
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            keys += [f"{name}.{module._layout.float_name(part)}" for part in WEIGHTS]

    def touches_packed_layers(transform: Any) -> bool:
        if not isinstance(transform, WeightConverter):
            return False
        try:
            reverse = transform.reverse_transform()
        except NotImplementedError:  # save_pretrained will say so itself, and this must not fail after a change
            return False
        return any(reverse.rename_source_key(key)[1] is not None for key in keys)

    # These are the transforms that save_pretrained reverses: those that from_pretrained used, or else the usual ones.
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        transforms = [each for each in usual if not isinstance(each, PrefixChange)]
    kept = [each for each in transforms if not touches_packed_layers(each)]
    if len(kept) < len(transforms):
        model._weight_conversions = kept
