"""8-bit activations for a checkpoint's layers."""

import dataclasses
from collections.abc import Mapping

import torch

from .._checkpoints import _stored
from .._checkpoints._layer import FLOATS, Layer
from .._checkpoints._tensor import Tensor
from .._ops.linear import grouped_linear, linear
from .._ops.row import quantize
from .._weight import PackedWeight


def with_activations(layer: Layer, activations: str | None, tensors: Mapping[str, Tensor]) -> Layer:
    """`tensors` are the checkpoint's others, under their names in the file."""
    if activations in (None, layer.activations):
        return layer
    return dataclasses.replace(layer, activations=activations, static_scale=_stored_scale(layer.name, tensors))


def _stored_scale(name: str, tensors: Mapping[str, Tensor]) -> float | None:
    """The kernels take no zero point for x. A scale that has one, or several for a tensor, gives way to each row's."""
    scale = tensors.get(f"{name}.input_scale") or tensors.get(f"{name}.activation_scale")
    zero = tensors.get(f"{name}.input_zero_point")
    if scale is None or any(side != 1 for side in scale.shape) or (zero is not None and zero.read().any()):
        return None
    value = float(scale.read().item())
    if scale.dtype not in FLOATS or not _stored.is_static_scale(value):
        raise scale.error(f"is {value} in {scale.dtype}, and a static scale must be a positive float")
    return value


def scale_suits(layer: Layer, weight: PackedWeight) -> bool:
    """A scale that was made for a format of another range, such as NVFP4's, would clip x."""
    return weight.format in (layer.activations, "int4")


def check_kernel(layer: Layer, weight: PackedWeight) -> None:
    """A product of no rows is checked like any other, and launches nothing."""
    if layer.activations is None:
        return
    x = quantize(weight._tensor.new_empty((0, weight.shape[-1]), dtype=torch.bfloat16), layer.activations)
    try:
        if len(weight.shape) == 2:
            linear(x, weight)
        else:
            grouped_linear(x, weight, x.codes.new_zeros(weight.shape[0], dtype=torch.int32))
    except ValueError as error:
        other = " or choose 'fp8'" if layer.activations == "int8" and weight.format != "int8" else ""
        raise ValueError(
            f"{layer.origin}: no kernel multiplies the {weight.format} codes and scales of layer {layer.name} exactly "
            f"by {layer.activations} activations: leave activations out{other}"
        ) from error
