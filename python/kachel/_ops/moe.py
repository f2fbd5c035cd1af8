"""The operators around a mixture of experts."""

from typing import Any

from .._call import call
from .._config import Config
from .._weight import PackedWeight
from .linear import parts_of


def moe(
    x: Any,
    w1: PackedWeight,
    w2: PackedWeight,
    ids: Any,
    weights: Any,
    *,
    activation: str | None = "swiglu",
    bias1: Any = None,
    bias2: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    config: Config | None = None,
) -> Any:
    """A layer of experts: the sum over a token's slots of weight * linear(activation(linear(x, w1[id])), w2[id]).

    Args:
        x: [..., K], as for `linear`.
        w1: an [E, N, K] weight from `pack` or `stack`. For a gate it is gated, and N counts both halves.
        w2: an [E, N, K] weight, whose K is the number of the activation's results.
        ids: int32 [..., slots], as `topk_softmax` gives them. One outside 0 to E - 1 adds 0. Only the kernels read
            them, so they may change between the replays of a graph.
        weights: [..., slots] of float32, float16 or bfloat16.
        activation: any of `linear`'s.
        bias1: [N], or [E, N] for one of each expert's own.
        bias2: likewise.
        config: constraints on both products.
    """
    arguments = (w1, w2, ids, weights, activation, bias1, bias2, out, out_dtype)
    return call("moe", *parts_of(x), *arguments, config=config)


def moe_sort(ids: Any, experts: int, *, config: Config | None = None) -> tuple[Any, Any]:
    """Lists a router's choices by expert, stably. `ids` is int32 [..., slots], as `topk_softmax` gives it.

    Returns:
        int32 `order` and `offsets`. `order` has the places in `ids.flatten()`, and expert e's end at `offsets[e]`,
        as `grouped_linear` takes it. Ids outside 0 to `experts` - 1 are left out, and the rest of `order` is -1.
    """
    results: tuple[Any, Any] = call("moe_sort", ids, experts, config=config)
    return results
