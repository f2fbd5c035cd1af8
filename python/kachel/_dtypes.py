"""Element types, as the frameworks and their users spell them."""

import functools
from typing import Any

import numpy as np

from ._native import Type

# PyTorch, NumPy, CuPy and JAX agree on these names.
DTYPE_NAMES = {
    Type.fp32: "float32",
    Type.fp16: "float16",
    Type.bf16: "bfloat16",
    Type.fp8: "float8_e4m3fn",
    Type.bf8: "float8_e5m2",
    Type.fp8_fnuz: "float8_e4m3fnuz",
    Type.bf8_fnuz: "float8_e5m2fnuz",
    Type.int8: "int8",
    Type.uint8: "uint8",
    Type.e8m0: "float8_e8m0fnu",
    Type.int32: "int32",
}
FLOAT8_TYPES = (Type.fp8, Type.bf8, Type.fp8_fnuz, Type.bf8_fnuz, Type.e8m0)
_TYPES = {spelling: type_ for type_, name in DTYPE_NAMES.items() for spelling in (name, type_.name)}


def dtype_spelling(dtype: Any) -> str:
    if isinstance(dtype, type):  # a scalar type, such as np.float16 or jnp.bfloat16
        return dtype.__name__
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=64)
def _find_type(dtype: Any) -> Type | None:
    return _TYPES.get(dtype_spelling(dtype))


def element_type(name: str, dtype: Any) -> Type:
    """The type of the array `name`, from its dtype."""
    found = _find_type(dtype)
    if found is None:
        spelling = dtype_spelling(dtype)
        for_integers = "int32 if it holds indices, to int8 for matmul, to uint8 if it holds codes, or else to "
        raise ValueError(
            f"{name} has dtype {spelling}: convert it to {for_integers if 'int' in spelling else ''}bfloat16 or float16"
        )
    return found


def parse_dtype(name: str, dtype: Any) -> Type:
    """The type that the argument `name` asks for."""
    found = _find_type(dtype) if type(dtype).__hash__ is not None else None
    if found is None:
        raise ValueError(f'{name} is {dtype!r}: use a name such as "bf16", "fp16" or "fp32", or a framework\'s dtype')
    return found


@functools.cache
def numpy_dtype(type_: Type) -> np.dtype[Any]:
    name = DTYPE_NAMES[type_]
    if type_ not in (Type.bf16, *FLOAT8_TYPES):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise RuntimeError(f"a {name} array of NumPy or CuPy needs ml_dtypes: pip install ml_dtypes") from error
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
