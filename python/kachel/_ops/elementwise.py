"""A caller's own expression of arrays."""

from typing import Any

from .._call import call
from .._config import Config


def elementwise(
    expression: str, /, *, out: Any = None, out_dtype: Any = None, config: Config | None = None, **arrays: Any
) -> Any:
    """Evaluates a C++ expression of floats for each element of up to eight named arrays, which broadcast.

        kachel.elementwise("a > 0 ? a * b : b - k", a=a, b=b, k=0.5)

    The expression is compiled as source. It can call abs, floor, ceil, sqrt, rsqrt, exp, log, tanh, sigmoid, relu,
    gelu, gelu_tanh, silu, isnan, min, max and clamp. The arrays hold floats of any width, int8 or uint8. `out` may be
    one of them, and `out_dtype` defaults to the widest of their types. Up to eight further operands may be plain
    numbers, which are rounded to float32 and can change from call to call without a new kernel.
    """
    return call("elementwise", expression, arrays, out, out_dtype, config=config)
