"""The quickest way for a layer to the table's kachel::linear."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .. import _native
from .._call import OPERATORS
from .._dtypes import dtype_spelling
from .._frameworks import _torch_operators  # noqa: F401, since importing it defines the operators
from .._frameworks._torch import FRAMEWORK as TORCH
from .._frameworks._torch_activations import PLAIN_ACTIVATIONS
from .._frameworks._torch_weights import packed_in
from .._ops.elementwise import elementwise
from .._ops.linear import parts_of
from .._ops.row import quantize
from .._quantized import Quantized
from .._weight import PackedWeight

_LINEAR = OPERATORS["linear"]
_CODE_DTYPES = {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2, "int8": torch.int8}


def _swiglu_oai(gate: Any, up: Any) -> Any:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def _of_halves(gate: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda sums: gate(*sums.tensor_split(2, dim=-1))


# These take a gated weight's two halves.
GATES: dict[str, Callable[[Any, Any], Any]] = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": _swiglu_oai,
}

# For where the activation cannot be fused.
ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda sums: sums,
    **PLAIN_ACTIVATIONS,
    **{name: _of_halves(gate) for name, gate in GATES.items()},
}


def weight_in(memory: torch.Tensor) -> PackedWeight:
    return PackedWeight(packed_in(memory), TORCH)


def x_dtype_for(weight: PackedWeight) -> Any:
    """What a float32 x is rounded to."""
    return torch.float16 if weight.format == "fp16" else torch.bfloat16


def narrowed(x: Any, x_dtype: Any) -> tuple[Any, Any]:
    """An x that the kernels take, and the result's dtype."""
    if x.dtype is not torch.float32:
        return x, x.dtype
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        return x.to(dtype), dtype
    return x.to(x_dtype), torch.float32


MOST_ROWS_UNQUANTISED = 128


def rows_worth_quantising(weight: PackedWeight) -> int:
    """From so many rows on, 8-bit tensor cores save more time than the kernel that quantises x takes.

    With fewer, reading the weight sets the pace. 4-bit codes that are expanded to fp8 gain less, and so start later.
    """
    gains_much = weight.format in ("fp8", "bf8", "int8") or weight.activations
    return 1 + (MOST_ROWS_UNQUANTISED // 2 if gains_much else MOST_ROWS_UNQUANTISED)


def quantised(x: Any, format: str, scale: float | None) -> Quantized:
    """With a scale for each row, unless one is given for all. What exceeds that one's range saturates."""
    if scale is None:
        return quantize(x, format)
    scales = x.new_full((*x.shape[:-1], 1), scale, dtype=torch.float32)
    return Quantized(elementwise("x / s", x=x, s=scales, out_dtype=_CODE_DTYPES[format]), scales, format)


def multiply(
    x: Any,
    memory: Any,
    form: str,
    bias: Any,
    activation: str | None,
    out_dtype: Any,
    x_format: str | None = None,
    x_scale: float | None = None,
) -> Any:
    """kachel.linear, by the quickest way that serves autograd and the compiler where they are at work.

    With `x_format`, x is first `quantised` to that.
    """
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        TORCH.refuse_tangent("x", x)
        if bias is not None:
            TORCH.refuse_tangent("bias", bias)
        parts = (x if x_format is None else _straight_through(x, x_format, x_scale), None, None, None)
        if activation is None:
            return _in_graph(parts, memory, form, bias, None, out_dtype)
        return ACTIVATIONS[activation](_in_graph(parts, memory, form, bias, None, torch.float32)).to(out_dtype)
    parts_of_x = (x, None, None, None) if x_format is None else parts_of(quantised(x, x_format, x_scale))
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return _in_graph(parts_of_x, memory, form, bias, activation, out_dtype)
    # PyTorch's dispatch of an operator takes longer than all the rest.
    return _native.run(_LINEAR, (*parts_of_x, packed_in(memory), bias, activation, None, out_dtype, False), "")


def _straight_through(x: Any, format: str, scale: float | None = None) -> Any:
    """The quantised values in the type of x, with the gradient of x itself, since codes can have none."""
    quantized = quantised(x.detach(), format, scale)
    return (quantized.codes.float() * quantized.scales).to(x.dtype) + (x - x.detach())


def _in_graph(x: tuple[Any, ...], memory: Any, form: str, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    return torch.ops.kachel.linear(*x, memory, form, bias, activation, dtype_spelling(out_dtype), False, "")
