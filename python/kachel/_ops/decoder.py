"""Products that also do the small steps between them. Each is one launch for the few rows of a decoding step."""

from typing import Any

from .._call import call
from .._config import Config
from .._normalized import Normalized
from .._weight import PackedWeight
from .elementwise import elementwise
from .kv_cache import append_kv, rope
from .linear import linear, parts_with_squares
from .row import rms_norm

# With more rows the product gains more by tiles that cannot do these steps than their own launches cost.
MOST_ROWS = 64
_FEW_ROWS = 8
_HEAD_SIZES = (16, 32, 64, 128)


def _dtype(array: Any) -> str:
    return str(getattr(array, "dtype", "")).rpartition(".")[2]


def _invariance(config: Config | None) -> Config | None:
    """Gives all that the other steps take of a product's constraints. With it, no way may depend on the rows."""
    return {"batch_invariant": True} if config and config.get("batch_invariant") else None


def _is_short(rows: Any, config: Config | None) -> bool:
    return _invariance(config) is None and rows <= MOST_ROWS


def linear_add_norm(
    x: Any,
    w: PackedWeight,
    residual: Any,
    norm_weight: Any,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out: Any = None,
    config: Config | None = None,
) -> tuple[Any, Any]:
    """Gives the sum residual + linear(x, w, bias), and rms_norm(sum, norm_weight) for the next product.

    Args:
        x: [M, K], as for `linear`.
        residual: [M, N]. `out`, which gets the sum, may be this array.
        norm_weight: [N].

    Returns:
        The sum, and what `linear` and `linear_qkv` take as x: a `Normalized` for up to 64 rows of bfloat16, and
        otherwise an array.
    """
    # In float16, the sum times the norm's weight could overflow.
    if _dtype(residual) == "bfloat16" and residual.ndim == 2 and _is_short(residual.shape[0], config):
        span = 16 if residual.shape[0] <= _FEW_ROWS else 64
        arguments = (w, bias, residual, norm_weight, span, out)
        total, values, squares = call("linear_add_norm", *parts_with_squares(x), *arguments, config=config)
        return total, Normalized(values, squares, eps)
    product = linear(x, w, bias, out_dtype=residual.dtype, config=config)
    for name, array, shape in [("residual", residual, product.shape), ("norm_weight", norm_weight, product.shape[-1:])]:
        if array.shape != shape:
            raise ValueError(f"{name} has shape {tuple(array.shape)}: it must be {tuple(shape)}")
    total = elementwise("a + b", a=product, b=residual, out=out)
    return total, rms_norm(total, norm_weight, eps=eps, config=_invariance(config))


def linear_qkv(
    x: Any,
    w: PackedWeight,
    cos: Any,
    sin: Any,
    positions: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    bias: Any = None,
    *,
    q_norm: Any = None,
    k_norm: Any = None,
    eps: float = 1e-5,
    config: Config | None = None,
) -> Any:
    """Multiplies x [T, K] by the weights of Q, K and V, then does `rope` and `append_kv`. Returns q [T, H, D].

    Args:
        w: `concat` of the three weights.
        cos: with sin and positions, as for `rope`. The halves of a head turn.
        k_cache: with v_cache and slots, as for `append_kv`. Both have one shape, and q gets their 16-bit type.
        q_norm: [D]. With it and k_norm, each head of Q and K goes through `rms_norm` before it turns.
    """
    if k_cache.ndim != 4 or cos.ndim != 2 or positions.ndim != 1:
        shapes = ", ".join(str(tuple(each.shape)) for each in (k_cache, cos, positions))
        raise ValueError(f"k_cache, cos and positions have shapes {shapes}: they must have 4, 2 and 1 dimensions")
    kv_heads, size = k_cache.shape[2:]
    # The operator has the words for what is wrong with these.
    is_malformed = (
        size == 0 or w.shape[0] % size != 0 or w.shape[0] < 2 * kv_heads * size or (q_norm is None) != (k_norm is None)
    )
    if is_malformed or (size in _HEAD_SIZES and 2 * cos.shape[1] == size and _is_short(positions.shape[0], config)):
        arguments = (w, bias, cos, sin, positions, k_cache, v_cache, slots, q_norm, k_norm, eps, None)
        return call("linear_qkv", *parts_with_squares(x), *arguments, config=config)
    heads = linear(x, w, bias, out_dtype=k_cache.dtype, config=config)
    heads = heads.reshape(heads.shape[0], w.shape[0] // size, size)
    first_v = heads.shape[1] - kv_heads
    first_k = first_v - kv_heads
    if q_norm is None:
        turned = rope(heads[:, :first_v], cos, sin, positions)
        q, k = turned[:, :first_k], turned[:, first_k:]
    else:
        q, k = (
            rope(rms_norm(part, weight, eps=eps, config=_invariance(config)), cos, sin, positions)
            for part, weight in [(heads[:, :first_k], q_norm), (heads[:, first_k:first_v], k_norm)]
        )
    append_kv(k, heads[:, first_v:], k_cache, v_cache, slots)
    return q
