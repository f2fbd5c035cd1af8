"""kachel.linear as a PyTorch operator, for torch.compile and autograd.

An operator takes only tensors and numbers, so a weight goes as the tensor of its packed bytes. That makes it an input
of the compiled graph: layers of one shape share their code, and a CUDA graph notices when the memory is another. The
kernel is chosen inside, so that no graph depends on M.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .. import _linear
from .._frameworks._torch import FRAMEWORK as TORCH
from .._weight import PackedWeight

_weights: dict[int, PackedWeight] = {}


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


def register(weight: PackedWeight) -> None:
    """Gives the weight its one tensor, which keeps it alive, and whose version counts its updates."""
    if weight._tensor is not None:
        return
    with torch.inference_mode(False):  # or it would have no version
        weight._tensor = weight._packed.memory_as_tensor()
    address = weight._tensor.data_ptr()
    # A second handle, as the first would keep the tensor alive in turn.
    _weights[address] = PackedWeight(weight._packed, weight._origin)
    weakref.finalize(weight._tensor, _weights.pop, address)


def weight_in(memory: torch.Tensor) -> PackedWeight:
    weight = _weights.get(memory.data_ptr())
    if weight is None:
        raise RuntimeError(
            "this layer's buffer was copied apart from its packed weight, and a copy is no weight: move a "
            "kachel.nn.Linear with .to(), copy it with copy.deepcopy, and do not offload its buffer"
        )
    return weight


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


def multiply(x: Any, memory: Any, n: int, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    """kachel.linear, by the quickest way that serves autograd and the compiler where they are at work."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        TORCH.refuse_tangent("x", x)
        if bias is not None:
            TORCH.refuse_tangent("bias", bias)
        if activation is not None:
            return ACTIVATIONS[activation](linear(x, memory, bias, None, n, torch.float32)).to(out_dtype)
    elif not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        # PyTorch's dispatch of an operator takes longer than all the rest.
        return _linear.linear(x, weight_in(memory), bias, activation=activation, out_dtype=out_dtype)
    return linear(x, memory, bias, activation, n // 2 if activation == "swiglu" else n, out_dtype)


@torch.library.custom_op("kachel::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    memory: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    columns: int,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    with torch.no_grad():
        return _linear.linear(x, weight_in(memory), bias, activation=activation, out_dtype=out_dtype)


@linear.register_fake
def _(x: Any, memory: Any, bias: Any, activation: str | None, columns: int, out_dtype: Any) -> Any:
    return x.new_empty((*x.shape[:-1], columns), dtype=out_dtype)


@torch.library.custom_op("kachel::unpack", mutates_args=())
def unpack(memory: torch.Tensor, n: int, k: int) -> torch.Tensor:
    return weight_in(memory)._unpack_for(TORCH)


@unpack.register_fake
def _(memory: Any, n: int, k: int) -> Any:
    return memory.new_empty((n, k), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, memory, bias, ctx.activation, _, _ = inputs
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
    return of_x, None, of_bias, None, None, None


linear.register_autograd(_backward, setup_context=_remember)
