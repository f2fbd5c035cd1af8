"""Tells the user when much of a model stays unpacked."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from . import _model, _model_experts
from ._experts import Experts
from ._store import Store

# Above the share of a language head, which checkpoints leave in 16 bits as a rule, in all but the smallest models.
_LARGE_SHARE = 0.2
_MOST_REASONS = 4


def report_unpacked(model: Any, reason_for: Callable[[str], str], skip: list[str]) -> None:
    """Warns, in the name of the caller's caller, if a large share of the matrices is not packed.

    Embeddings, and what the user has asked to skip, do not count. `reason_for` takes the name of a layer that could
    have been replaced, and says why it was not.
    """
    sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name, parameter in _unpacked_matrices(model, skip).items():
        owner = name.rpartition(".")[0]
        module = model.get_submodule(owner)
        kind = _model_experts if _model_experts.uses_interface(module) else _model
        reason = kind.why_not_replaceable(module) or reason_for(owner)
        sizes[reason][name] = parameter.numel()
    by_reason = {reason: sum(each.values()) for reason, each in sizes.items()}
    unpacked = sum(by_reason.values())
    total = unpacked + sum(math.prod(each.weight.shape) for each in model.modules() if isinstance(each, Store))
    if unpacked <= _LARGE_SHARE * total:
        return
    lines = [
        f"\n  {by_reason[reason] / total:.0%} in {_model.some(list(sizes[reason]))}: {reason}"
        for reason in sorted(by_reason, key=by_reason.__getitem__, reverse=True)[:_MOST_REASONS]
    ]
    summary = (
        f"Kachel leaves {unpacked / total:.0%} of this model's matrices unpacked, so they are no smaller or faster:"
    )
    warnings.warn(summary + "".join(lines), stacklevel=3)


def _unpacked_matrices(model: Any, skip: list[str]) -> dict[str, Any]:
    expected = {
        _model.identity(parameter)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag | Experts) or _model.matches_any(name, skip)
        for parameter in module.parameters(recurse=False)
    }
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if not torch.nn.parameter.is_lazy(parameter)
        if parameter.ndim >= 2 and _model.identity(parameter) not in expected
    }
