"""Products of arrays that are not packed."""

from collections.abc import Sequence
from typing import Any

from .._call import call
from .._config import Config


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """Computes activation(alpha * a @ b + beta * out + bias), on the current stream of a's framework.

    Shapes and broadcasting are those of numpy.matmul, and every array may have any strides.

    Args:
        a: [..., M, K] or [K], of bfloat16, float16, float32, int8, float8_e4m3fn or float8_e5m2.
        b: [..., K, N] or [K], of a's type. The two float8 types may be mixed, and so may a 16-bit float with an
            8-bit type, either way round.
        bias: [N] of float32, float16 or bfloat16.
        activation: "relu", "gelu", "gelu_tanh", "silu" or None.
        alpha: the product's factor.
        beta: the factor of out's old values. With 0 they are not read.
        out: of the result's shape, to be written and returned. It must not overlap an input.
        out_dtype: bfloat16, float16, float32, or for two int8 also int32, with no alpha, beta, bias or activation.
            The default is the type of `out`, else int32 for two int8, bfloat16 for two float8, or the wider type.
        fast_math: allows tf32 for float32, and sums of float8 products in the tensor cores' own, shorter format.
        config: constraints on the plan, such as {"persistent": True, "stages": 3}.

    Returns:
        [..., M, N] without the dimension that a vector lacks, an array of a's framework.
    """
    return call("matmul", a, b, bias, out, activation, alpha, beta, out_dtype, fast_math, config=config)


def einsum(
    equation: str,
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> Any:
    """The contraction of two arrays that an equation such as "gmk,gnk->gmn" describes, as in numpy.einsum.

    The equation may have an ellipsis, repeat a letter in an operand, or leave the result's term out. The types and the
    other arguments are those of `matmul`.
    """
    return call("einsum", equation, a, b, out, out_dtype, fast_math, config=config)


def grouped_matmul(
    list_of_a: Sequence[Any],
    list_of_b: Sequence[Any],
    *,
    bias: Sequence[Any] | None = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Sequence[Any] | None = None,
    out_dtype: Any = None,
    fast_math: bool = False,
    config: Config | None = None,
) -> list[Any]:
    """`matmul` for each pair of matrices, in few launches. Each pair has its own M, N and K, which may be 0.

    `bias` and `out` are lists too, with an array for each pair. No `out` may overlap any other array.
    """
    arguments = (list_of_a, list_of_b, bias, out, activation, alpha, beta, out_dtype, fast_math)
    results: list[Any] = call("grouped_matmul", *arguments, config=config)
    return results
