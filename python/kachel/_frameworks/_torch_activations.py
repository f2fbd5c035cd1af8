"""The activations that are no gates, in PyTorch, for where autograd must see them."""

from collections.abc import Callable
from typing import Any

from torch.nn import functional

PLAIN_ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "silu": functional.silu,
}
