"""The operators around a mixture of experts."""

from typing import Any

from .._call import call
from .._config import Config


def moe_sort(ids: Any, experts: int, *, config: Config | None = None) -> tuple[Any, Any]:
    """Lists a router's choices by expert, stably. `ids` is int32 [..., slots], as `topk_softmax` gives it.

    Returns:
        int32 `order` and `offsets`. `order` has the places in `ids.flatten()`, and expert e's end at `offsets[e]`,
        as `grouped_linear` takes it. Ids outside 0 to `experts` - 1 are left out, and the rest of `order` is -1.
    """
    results: tuple[Any, Any] = call("moe_sort", ids, experts, config=config)
    return results
