"""From the parameters that vLLM has loaded, fused and sharded to the arguments of `pack`, on their own device.

This needs nothing of vLLM. Each function takes one matrix, or a stack of experts.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._checkpoints._floats import MX_GROUP, NV_GROUP
from ..._checkpoints._gptq_awq import AWQ_NIBBLES
from ..._checkpoints._layer import USUAL_ZERO
from ..._pack_arguments import ALL

# Kachel finds the activations' scales itself, and the biases are no part of the weight.
NOT_PACKED = {"bias", "weight_shape", "input_scale", "input_global_scale", "input_zero_point", "azp_adj"}
_SIGN_BIT = 0x80


class Parameters:
    """Those of one weight, by their names without a prefix.

    Args:
        widths: the rows of each layer of the checkpoint that vLLM has joined in it.
        block: the shape of a block of fp8 that shares its scale, if there are any.
    """

    def __init__(self, tensors: Mapping[str, Any], widths: Sequence[int], k: int, block: Any = None) -> None:
        self._left = {name: each.data for name, each in tensors.items() if name not in NOT_PACKED}
        self.widths, self.k, self.block = widths, k, block

    def take(self, *names: str) -> Any:
        return next((self._left.pop(name) for name in names if name in self._left), None)

    def read(self, reader: "Reader") -> "Arguments":
        """Raises ValueError for a weight that Kachel does not know to the last tensor."""
        arguments = reader(self)
        if self._left:
            raise ValueError(f"it has {', '.join(self._left)}")
        if arguments.weight.shape[-2:] != (sum(self.widths), self.k):
            raise ValueError(f"its codes have the shape {tuple(arguments.weight.shape)}")
        return arguments

    def by_rows(self, values: Any) -> Any:
        """From one value for each joined layer to one for each row."""
        widths = torch.tensor(self.widths, device=values.device)
        return values.float().repeat_interleave(widths, dim=-1)


@dataclasses.dataclass
class Arguments:
    weight: Any
    format: str
    scales: Any
    group_size: Any
    zeros: Any = None
    global_scale: Any = None

    def with_rows(self, rows: Any) -> "Arguments":
        """The same with the rows in another order."""
        if isinstance(self.group_size, tuple):
            raise ValueError("its gate is interleaved within blocks that share a scale")
        moved = {name: getattr(self, name) for name in ("weight", "scales", "zeros")}
        moved = {name: each[..., rows, :] for name, each in moved.items() if each is not None}
        if self.global_scale is not None and self.global_scale.shape == self.weight.shape[:-1]:
            moved["global_scale"] = self.global_scale[..., rows]
        return dataclasses.replace(self, **moved)


Reader = Callable[[Parameters], Arguments]


def _fields(words: Any, bits: int) -> Any:
    """Splits the last dimension's words into fields, the lowest first, as uint8."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def _integers(words: Any, scales: Any, zeros: Any, k: int) -> Arguments:
    """The codes lie along the last dimension of `words`, with an offset that makes them unsigned."""
    bits, groups = 32 * words.shape[-1] / k, scales.shape[-1]
    if bits not in (4, 8) or k % groups or (bits == 8 and zeros is not None):
        raise ValueError(f"it has {bits:g} bits{'' if zeros is None else ' and zero points'}, in {groups} groups")
    codes, group_size = _fields(words, int(bits)), ALL if groups == 1 else k // groups
    if bits == 8:
        return Arguments((codes ^ _SIGN_BIT).view(torch.int8), "int8", scales, group_size)
    return Arguments(codes, "int4", scales, group_size, zeros)


def gptq(parameters: Parameters) -> Arguments:
    """For a symmetric one, whose zero points no kernel reads."""
    parameters.take("qzeros")
    return _integers(parameters.take("qweight").mT, parameters.take("scales").mT, None, parameters.k)


def awq(parameters: Parameters) -> Arguments:
    def columns(words: Any) -> Any:
        return _fields(words, 4).unflatten(-1, (-1, 8))[..., AWQ_NIBBLES.tolist()].flatten(-2).mT

    codes, zeros = columns(parameters.take("qweight")), columns(parameters.take("qzeros"))
    group_size = ALL if zeros.shape[-1] == 1 else parameters.k // zeros.shape[-1]
    zeros = None if (zeros == USUAL_ZERO).all() else zeros
    return Arguments(codes, "int4", parameters.take("scales").mT, group_size, zeros)


def packed_integers(parameters: Parameters) -> Arguments:
    words, scales, zeros = map(parameters.take, ("weight_packed", "weight_scale", "weight_zero_point"))
    if zeros is not None:
        zeros = _fields(zeros.mT, 4).mT[..., : scales.shape[-2], :]
    return _integers(words, scales, zeros, parameters.k)


def octets(parameters: Parameters) -> Arguments:
    """int8 or fp8, with a scale for each block, each row or each of the joined layers."""
    codes, scales = parameters.take("weight"), parameters.take("weight_scale", "weight_scale_inv")
    format = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}.get(codes.dtype)
    if format is None or not scales.is_floating_point():
        raise ValueError(f"it has codes of {codes.dtype} and scales of {scales.dtype}")
    if parameters.block is not None:
        if any(width % parameters.block[0] for width in parameters.widths[:-1]):
            raise ValueError(f"its blocks of {parameters.block[0]} rows do not divide {parameters.widths[0]}")
        return Arguments(codes, format, scales.float(), tuple(parameters.block))
    if scales.ndim < codes.ndim:
        scales = scales.reshape(*codes.shape[:-2], -1)
        # Layers that were joined in the file already have one scale, and the other places keep a negative mark.
        scales = parameters.by_rows(torch.where(scales < 0, scales[..., :1], scales))[..., None]
    return Arguments(codes, format, scales, ALL)


def mxfp4(parameters: Parameters) -> Arguments:
    codes = _fields(parameters.take("weight_packed", "weight"), 4)
    return Arguments(codes, "mxfp4", parameters.take("weight_scale"), MX_GROUP)


def nvfp4(parameters: Parameters) -> Arguments:
    """compressed-tensors divides by its global scales."""
    codes = _fields(parameters.take("weight_packed"), 4)
    factors = parameters.take("weight_global_scale").reciprocal().reshape(*codes.shape[:-2], -1)
    factors = factors[..., 0].reshape(-1) if (factors == factors[..., :1]).all() else parameters.by_rows(factors)
    return Arguments(codes, "nvfp4", parameters.take("weight_scale").view(torch.uint8), NV_GROUP, None, factors)
