"""What Kachel's autograd functions share."""

from typing import Any

import torch


def distinct(*inputs: Any) -> list[Any]:
    """torch.compile refuses an autograd function that gets one tensor twice, so each repeat becomes a view."""
    results: list[Any] = []
    for each in inputs:
        is_repeat = isinstance(each, torch.Tensor) and any(each is earlier for earlier in results)
        results.append(each.view_as(each) if is_repeat else each)
    return results
