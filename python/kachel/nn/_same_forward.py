"""Proves that a subclass of torch.nn.Linear computes what its base does, by running its forward on symbols.

A trial on numbers would pass a forward that differs only for some inputs, or only in training.
"""

import inspect
from collections.abc import Callable
from typing import Any

# What each step gives. A forward that takes any other step may compute something else.
_STEPS: dict[tuple[object, ...], str] = {
    ("t", "w"): "w.T",
    **{("transpose", "w", *dims): "w.T" for dims in [(0, 1), (1, 0), (-1, -2), (-2, -1)]},
    ("matmul", "x", "w.T"): "x @ w.T",
    ("linear", "x", "w"): "x @ w.T",
    ("linear", "x", "w", None): "x @ w.T",
    ("linear", "x", "w", "b"): "x @ w.T + b",
    ("add", "x @ w.T", "b"): "x @ w.T + b",
    ("add", "b", "x @ w.T"): "x @ w.T + b",
    **{("to", parameter, "x.dtype"): parameter for parameter in "wb"},
    **{("type_as", parameter, "x"): parameter for parameter in "wb"},
}


class _Symbol:
    def __init__(self, text: str) -> None:
        self.text = text

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Symbol":
        return _step(function.__name__, *args, *(kwargs or {}).values())

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return _step("t", self)
        if name == "dtype":
            return _Symbol(f"{self.text}.dtype")
        if name not in ("t", "transpose", "matmul", "add", "to", "type_as"):
            raise LookupError(name)
        return lambda *args: _step(name, self, *args)

    def __matmul__(self, other: object) -> "_Symbol":
        return _step("matmul", self, other)

    def __add__(self, other: object) -> "_Symbol":
        return _step("add", self, other)

    def __eq__(self, other: object) -> bool:
        raise LookupError("a branch on the input")


def _step(name: str, *operands: Any) -> _Symbol:
    return _Symbol(_STEPS[name, *(each.text if type(each) is _Symbol else each for each in operands)])


def _refuse(_: object, name: str, *value: object) -> None:
    """No AttributeError, which hasattr would swallow."""
    raise LookupError(name)


def computes_as_linear(layer_class: type, has_bias: bool) -> bool:
    """The forward sees nothing of its layer but the weight and the bias, so no flag or state can change its course."""
    forward: Callable[..., Any] = layer_class.forward  # type: ignore[attr-defined]
    members = {"weight": _Symbol("w"), "bias": _Symbol("b") if has_bias else None}
    try:
        bare_class = type("Bare", (layer_class,), members | {"__getattr__": _refuse, "__setattr__": _refuse})
        result = forward(object.__new__(bare_class), _Symbol("x"))
    except Exception:  # the forward is the user's, and symbols can fail it in any way
        return False
    takes_only_x = len(inspect.signature(forward).parameters) == 2
    return takes_only_x and type(result) is _Symbol and result.text == ("x @ w.T + b" if has_bias else "x @ w.T")
