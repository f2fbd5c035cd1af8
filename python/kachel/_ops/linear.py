"""Products with a packed weight."""

from typing import Any

from .._call import call
from .._config import Config
from .._normalized import Normalized
from .._quantized import Quantized
from .._weight import PackedWeight


def linear(
    x: Any,
    w: PackedWeight,
    bias: Any = None,
    *,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes activation(x @ w.unpack().T + bias) with float32 sums, on the current stream of x's framework.

    Args:
        x: [..., K] of bfloat16 or float16, with any strides; for a bf16 or fp16 weight, of the weight's type. Or a
            `Quantized`: int8 for an int8 weight or an int4 one that was packed for it, and fp8 or bf8 for any weight
            of 8 bits or fewer but int8. Or a `Normalized`.
        w: an [N, K] weight from `pack`, on x's device.
        bias: [N] of float32, float16 or bfloat16.
        activation: "relu", "gelu", "gelu_tanh", "silu" or None. A gated weight also takes a gate, which gives N / 2
            columns: "swiglu" is silu(gate) * up, "geglu_tanh" is Gemma's and "swiglu_oai" is gpt-oss's.
        out: [..., N], to be written and returned. It must not overlap an input.
        out_dtype: bfloat16, float16 or float32. The default is the type of `out`, else of x, or bfloat16 for codes.
        fast_math: allows sums of fp8 products in the tensor cores' own, shorter format.
        config: constraints on the plan, such as {"async": False, "stages": 3}.

    Returns:
        [..., N], an array of x's framework.
    """
    if isinstance(x, Normalized):
        return call("linear_normalized", *parts_with_squares(x), w, bias, activation, out, out_dtype, config=config)
    return call("linear", *parts_of(x), w, bias, activation, out, out_dtype, fast_math, config=config)


def grouped_linear(
    x: Any,
    w: PackedWeight,
    offsets: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """`linear` in one launch, with expert e's matrix for the rows from offsets[e - 1] (or 0) up to offsets[e].

    The rows of x past the last offset are not read. A new result has zeros there, and `out` keeps its values.

    Args:
        x: [M, K], sorted by expert.
        w: an [E, N, K] weight from `pack`.
        offsets: int32 [E] on x's device. Only the kernel reads it, so it may change between the replays of a graph. An
            offset counts as at least the one before it, and at most M.
        bias: [N], or [E, N] for one of each expert's own.
    """
    arguments = (w, offsets, bias, activation, out, out_dtype, fast_math)
    return call("grouped_linear", *parts_of(x), *arguments, config=config)


def parts_of(x: Any) -> tuple[Any, Any, str | None, int | None]:
    if isinstance(x, Quantized):
        return x.codes, x.scales, x.format, x.group_size
    return x, None, None, None


def parts_with_squares(x: Any) -> tuple[Any, ...]:
    return (x.values, None, None, None, x.squares, x.eps) if isinstance(x, Normalized) else (*parts_of(x), None, 0.0)
