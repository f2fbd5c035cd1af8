"""What Kachel's methods for linear layers and for experts share."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.logger import init_logger

from ..._checkpoints._layer import Layer
from ..._weight import PackedWeight, pack
from ...nn._store import Store
from ._parameters import NOT_PACKED, Arguments

logger = init_logger("vllm.kachel")


def under_the_name_of(method: Any, ours: type) -> Any:
    """vLLM's loaders tell by the name of a method's class how its parameters are laid out."""
    return type(type(method).__name__, (ours,), {})(method)


def parameters_of(layer: Any, prefix: str = "") -> dict[str, Any]:
    named = layer.named_parameters(recurse=False)
    return {name.removeprefix(prefix): each for name, each in named if name.startswith(prefix)}


def packed(arguments: Arguments, dtype: Any, gated: bool = False) -> PackedWeight:
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"the model runs in {dtype}")
    return pack(**vars(arguments), gated=gated)


def give_back(what: str, reason: object) -> None:
    logger.warning_once("Kachel leaves %s to vLLM's kernels, since %s", what, str(reason))


def hold(layer: Any, weights: Mapping[str, PackedWeight], stores: dict[str, Store]) -> None:
    """Puts each weight's memory in the place of the parameters with that prefix, as their `weight`.

    When vLLM reloads a layer, its graphs keep the first memory. So `stores` holds that, and it takes the new values.
    """
    for prefix, weight in weights.items():
        if (store := stores.setdefault(prefix, Store(weight, torch.bfloat16))).memory is not weight._tensor:
            if not (plain := weight._plain()).can_update(store.weight._packed):
                raise ValueError(f"the new weight, {weight!r}, differs from {store.weight!r} in more than its values")
            store.load(Layer(prefix, "vLLM", weight.shape, (), lambda plain=plain: plain))  # type: ignore[misc]
        for name in parameters_of(layer, prefix).keys() - NOT_PACKED:
            delattr(layer, prefix + name)
        layer.register_parameter(f"{prefix}weight", torch.nn.Parameter(store.memory, requires_grad=False))


def is_held(layer: Any, stores: Mapping[str, Store]) -> bool:
    """Whether the layer is as `hold` has left it. vLLM may process a layer twice."""
    held = {getattr(layer._parameters.get(f"{prefix}weight"), "data_ptr", int)() for prefix in stores}
    return bool(stores) and held == {store.memory.data_ptr() for store in stores.values()}
