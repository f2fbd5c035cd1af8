"""Inputs that are scaled before a layer, as AWQ and SmoothQuant need.

AWQ multiplies a layer's columns by a scale each, and divides the layer's input to make up for it. It folds that
division into the layer before wherever it can. After a GELU it cannot, so the file has the divisors as NAME.scales.
ModelOpt keeps factors in the layer itself, as its pre_quant_scale.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._checkpoints._layer import FLOATS
from .._checkpoints._tensor import Tensor
from ._linear import Linear
from ._tensors import from_array

SUFFIX = ".scales"
_ACTIVATIONS = ("act", "gelu_impl")  # as the models that AutoAWQ and transformers scale name them
ENDINGS = tuple(name + SUFFIX for name in _ACTIVATIONS)


class ScaledActivation(torch.nn.Module):
    """Its names are AWQ's, so a model's state_dict has the scales where the checkpoint had them."""

    def __init__(self, act: Callable[[Any], Any], scales: Any) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Any) -> Any:
        y = self.act(x)
        return (y / self.scales).to(y.dtype)


class ScaledLinear(Linear):
    """A `Linear` that first multiplies each column of x by a factor."""

    pre_quant_scale: Any

    def forward(self, x: Any) -> Any:
        return super().forward((x * self.pre_quant_scale).to(x.dtype))


def set_input_scales(layer: Linear, scales: Any) -> None:
    """None stands for ones. A layer that has factors gets the new ones in place, so that a captured graph sees them."""
    if isinstance(layer, ScaledLinear):
        with torch.inference_mode():
            layer.pre_quant_scale.copy_(torch.ones(()) if scales is None else scales)
    elif scales is not None:
        layer.__class__ = ScaledLinear
        layer.register_buffer("pre_quant_scale", scales.to(layer._store.memory.device))


def read_input_scales(tensor: Tensor) -> Any:
    scales = from_array(tensor.read())
    if not scales.isfinite().all():
        raise tensor.error("has a value that is NaN or infinite")
    return scales


def scalable_activations(model: Any) -> list[str]:
    """An activation may be a plain function. One that is scaled already has its scales as any other buffer."""
    return [
        f"{name}.{child}".removeprefix(".")
        for name, module in model.named_modules(remove_duplicate=False)
        for child in _ACTIVATIONS
        if callable(act := getattr(module, child, None))
        and not hasattr(module, "scales")
        and not hasattr(act, "scales")
    ]


def read_scales(tensor: Tensor, widths: set[int]) -> Any:
    """`widths` has the K of each linear layer beside the activation."""
    if tensor.dtype not in FLOATS or len(tensor.shape) != 1 or tensor.shape[0] not in widths:
        raise tensor.error(
            f"has the dtype {tensor.dtype} and the shape {tensor.shape}, and must have a float for each input of a "
            "linear layer beside the activation"
        )
    scales = from_array(tensor.read())
    if not (scales.isfinite() & (scales != 0)).all():
        raise tensor.error("has a value by which an activation cannot be divided")
    return scales
