"""The gates and norms of transformers' experts, and which of them the kernels compute."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ._float_experts import FloatLayout
from ._operators import ACTIVATIONS

# Dense where activations bend, and then so far out that any limit shows, while a product of two still fits float32.
_MAGNITUDES = [*(step / 4 for step in range(17)), 5.0, 6.5, 7.5, 12.0, *(2.0**power for power in (-9, 5, 10, 20, 60))]
# Wider than the roundings of float32, and far narrower than the difference between GELU and its approximations.
_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class OwnGate:
    """`module` is the model's own, less its weights."""

    module: Any
    layout: FloatLayout

    def __call__(self, sums: Any) -> Any:
        if not self.layout.gated:
            return self.module.act_fn(sums)
        if self.layout.interleaved:
            sums = torch.stack(sums.tensor_split(2, dim=-1), dim=-1).flatten(-2)
        return self.module._apply_gate(sums)

    def __repr__(self) -> str:
        return f"<that of {type(self.module).__name__}>"


@dataclasses.dataclass(frozen=True)
class OwnNorm:
    module: Any

    def __call__(self, rows: Any, ids: Any) -> Any:
        return self.module._apply_post_expert_norm(rows, ids)

    __repr__ = OwnGate.__repr__


@torch.no_grad()
def fused_name(gate: OwnGate, n: int) -> str | None:
    """The kernels' activation that computes what the gate does with sums of that width, if there is one."""
    if not n or any(each.state_dict() for name, each in gate.module.named_children() if name == "act_fn"):
        return None  # training or loading could change what it computes
    sums, reach = _probe(n, gate.layout.gated)
    result = _try(gate, sums)
    return next((name for name, each in ACTIVATIONS.items() if name and _agree(result, _try(each, sums), reach)), None)


@torch.no_grad()
def acts_by_column(activation: Any, n: int, gated: bool) -> bool:
    """Whether a share of the columns gives that share of the result, as ranks need that each hold some."""
    sums, reach = _probe(n, gated)
    function = activation if callable(activation) else ACTIVATIONS[activation]
    halves = sums.unflatten(-1, (1 + gated, -1))
    whole, share = _try(function, sums), _try(function, halves[..., 1::2].flatten(-2))
    return _agree(share, None if whole is None else whole[:, 1::2], reach[:, 1::2])


def _agree(result: Any, expected: Any, reach: Any) -> bool:
    if result is None or expected is None or not result.shape == expected.shape == reach.shape:
        return False
    return bool(((result == expected) | ((result - expected).abs() <= _TOLERANCE * (expected.abs() + reach))).all())


def _probe(n: int, gated: bool) -> tuple[Any, Any]:
    """Sums with all pairs of a gate and what it gates, and for each result the factor on the gate's rounding."""
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.float32, device="cpu")
    width = n // 2 if gated else n
    pairs = torch.cartesian_prod(values, values)
    places = torch.arange(-(-len(pairs) // width) * width, device="cpu").reshape(-1, width) % len(pairs)
    gate, up = pairs[places].unbind(-1)
    return (torch.cat([gate, up], dim=-1), up.abs().clamp(min=1)) if gated else (gate, torch.ones_like(gate))


def _try(function: Callable[[Any], Any], sums: Any) -> Any:
    """None for a function that cannot take the probe, as one with tensors of its own on another device."""
    try:
        return function(sums.clone())
    except RuntimeError:
        return None
