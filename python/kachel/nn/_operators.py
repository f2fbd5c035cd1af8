"""The table's kachel::linear with a gradient, and the quickest way to it for a layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .. import _native
from .._call import OPERATORS
from .._dtypes import dtype_spelling
from .._frameworks import _torch_operators  # noqa: F401, since importing it defines the operators
from .._frameworks._torch import FRAMEWORK as TORCH
from .._frameworks._torch_weights import packed_in
from .._weight import PackedWeight

_LINEAR = OPERATORS["linear"]


def _swiglu(sums: Any) -> Any:
    gate, up = sums.tensor_split(2, dim=-1)
    return functional.silu(gate) * up


# For where the activation cannot be fused.
ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda sums: sums,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": _swiglu,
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


def multiply(x: Any, memory: Any, form: str, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    """kachel.linear, by the quickest way that serves autograd and the compiler where they are at work."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        TORCH.refuse_tangent("x", x)
        if bias is not None:
            TORCH.refuse_tangent("bias", bias)
        if activation is not None:
            return ACTIVATIONS[activation](_in_graph(x, memory, form, bias, None, torch.float32)).to(out_dtype)
    elif not (torch.compiler.is_compiling() or torch._C._is_tracing()):
        # PyTorch's dispatch of an operator takes longer than all the rest.
        arguments = (x, None, None, None, packed_in(memory), bias, activation, None, out_dtype, False)
        return _native.run(_LINEAR, arguments, "")
    return _in_graph(x, memory, form, bias, activation, out_dtype)


def _in_graph(x: Any, memory: Any, form: str, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    return torch.ops.kachel.linear(
        x, None, None, None, memory, form, bias, activation, dtype_spelling(out_dtype), False, ""
    )


@torch.library.custom_op("kachel::unpack", mutates_args=())
def unpack(memory: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return weight_in(memory)._unpack_for(TORCH)


@unpack.register_fake
def _(memory: Any, n: int, k: int) -> Any:
    return memory.new_empty((n, k), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, _, _, _, memory, _, bias, ctx.activation, *_ = inputs
    # Not save_for_backward, whose hooks would copy the weight to offload it, and would no longer see it change.
    ctx.memory, ctx.version = memory, memory._version
    ctx.k, ctx.x_dtype, ctx.bias_dtype = x.shape[-1], x.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    if ctx.activation is not None:
        raise RuntimeError("kachel::linear has no gradient through a fused activation: use kachel.nn.Linear")
    if ctx.memory._version != ctx.version:
        raise RuntimeError(
            "this layer's packed weight was modified by an inplace operation, such as update or load_state_dict, "
            "after the forward pass: run backward first, or run the forward pass again"
        )
    n = gradient.shape[-1]
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = (gradient.float() @ unpack(ctx.memory, n, ctx.k)).to(ctx.x_dtype)
    if ctx.bias_dtype is not None:
        of_bias = gradient.float().unsqueeze(0).flatten(0, -2).sum(0).to(ctx.bias_dtype)
    return of_x, None, None, None, None, None, of_bias, None, None, None, None


torch.library.register_autograd("kachel::linear", _backward, setup_context=_remember)
