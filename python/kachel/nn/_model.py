"""Finds and replaces the linear layers of a model."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from .._weight import PackedWeight
from ._linear import Linear
from ._store import Store

Item = TypeVar("Item")


def is_conv1d(module: Any) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_dense(module: Any) -> bool:
    """Not a subclass, which may compute something else, or have its weight read by its parent."""
    return type(module) is torch.nn.Linear or is_conv1d(module)


def dense_weight(module: Any) -> Any:
    """[N, K]."""
    return module.weight.detach().t() if is_conv1d(module) else module.weight.detach()


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}: pass a torch.nn.Module")


def refuse_hooks(name: str, module: Any) -> None:
    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(f"{name} has a forward hook, which replacing it would lose: register that afterwards")


def packed_like(dense: Any, weight: PackedWeight, store: Store | None = None) -> Linear:
    layer = Linear(weight, dense.bias)
    layer._loads_transposed = is_conv1d(dense)
    if store is not None:
        layer._store = store
    layer.train(dense.training)
    return layer


def replace(model: Any, name: str, layer: Linear) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, layer)


def parse_patterns(argument: str, patterns: Iterable[str]) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} is {patterns!r}: pass a list of names, such as ['lm_head']")
    return listed


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern is any run of whole parts of the dotted name. It may hold wildcards, as in a shell."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def with_progress(items: list[Item], verb: str, progress: bool | None) -> Iterable[Item]:
    bar: Iterable[Item] = tqdm(items, desc=verb, unit="layer", disable=None if progress is None else not progress)
    return bar
