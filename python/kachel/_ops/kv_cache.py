"""The operators around attention."""

from typing import Any

from .._call import call
from .._config import Config


def rope(
    x: Any,
    cos: Any,
    sin: Any,
    positions: Any = None,
    *,
    interleaved: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Rotary position embedding: turns the first R values of each head, and copies the others.

    Args:
        x: [B, S, H, D] or [T, H, D]. `out` may be x itself.
        cos: [positions, R / 2].
        sin: likewise.
        positions: int32 that broadcast to [B, S] or [T]. By default a token's position is its index in S or T. One
            that the tables lack turns that token's values into NaN.
        interleaved: value 2i turns with value 2i + 1 (GPT-J), and not value i with value i + R / 2 (Llama).
    """
    return call("rope", x, cos, sin, positions, interleaved, out, config=config)


def append_kv(
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    config: Config | None = None,
) -> None:
    """Writes each row of k and v [T, Hk, D] into the caches [pages, page size, Hk, D], in place.

    Args:
        slots: int32 [T], each page * page size + place. One out of range, such as -1, is skipped. Of rows with one slot
            the last is written.
        k_scale: float32, one in all or [Hk], for a cache of float8_e4m3fn. That holds value / scale, and saturates.
        v_scale: likewise.
    """
    call("append_kv", k, v, k_cache, v_cache, slots, k_scale, v_scale, config=config)


def merge_attention(
    outs: Any, lses: Any, *, out: Any = None, out_dtype: Any = None, config: Config | None = None
) -> tuple[Any, Any]:
    """Gives attention's result over all keys, and its log-sum-exp, from those over parts of the keys.

    Args:
        outs: a list of up to 32 results [B, Sq, H, D] or [T, H, D], or one array with any number of them stacked.
            `out` may be one of a list's.
        lses: their natural log-sum-exps, as float32 [B, H, Sq] or [H, T]. A part with -inf adds nothing.
    """
    stacked = not isinstance(outs, list | tuple) and not isinstance(lses, list | tuple)
    parts = ([outs], [lses]) if stacked else (list(outs), list(lses))
    results: tuple[Any, Any] = call("merge_attention", *parts, stacked, out, out_dtype, config=config)
    return results
