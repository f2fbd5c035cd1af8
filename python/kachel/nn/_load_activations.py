"""8-bit activations for a checkpoint's layers, and whether they suit a weight."""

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
    try:
        _multiply_no_rows(weight, layer.activations)
    except ValueError as error:
        cause = _no_kernel(f"layer {layer.name}", weight, layer.activations)
        raise ValueError(f"{layer.origin}: {cause}") from error


def check_activations(name: str, weight: PackedWeight, activations: str | None) -> None:
    """A layer would otherwise fail only at its first input with enough rows to be quantised."""
    try:
        _multiply_no_rows(weight, activations)
    except ValueError as error:
        repack = ", or pack it with activations='int8'" if (weight.format, activations) == ("int4", "int8") else ""
        raise ValueError(_no_kernel(name, weight, activations) + repack) from error


def if_suitable(activations: str | None, weight: PackedWeight) -> str | None:
    """Activations that were chosen for another weight give way to 16 bits where no kernel takes them."""
    try:
        _multiply_no_rows(weight, activations)
    except ValueError:
        return None
    return activations


def _multiply_no_rows(weight: PackedWeight, activations: str | None) -> None:
    """Such a product is checked like any other, and launches nothing."""
    if activations is None:
        return
    x = quantize(weight._tensor.new_empty((0, weight.shape[-1]), dtype=torch.bfloat16), activations)
    if len(weight.shape) == 2:
        linear(x, weight)
    else:
        grouped_linear(x, weight, x.codes.new_zeros(weight.shape[0], dtype=torch.int32))


def _no_kernel(name: str, weight: PackedWeight, activations: str | None) -> str:
    other = " or choose 'fp8'" if activations == "int8" and weight.format not in ("int8", "bf16", "fp16") else ""
    return (
        f"no kernel multiplies the {weight.format} codes and scales of {name} exactly by {activations} activations: "
        f"leave activations out{other}"
    )
