"""The one way from a public function to its operator.

The extension reads the arrays, checks the call, allocates its results and launches it. Under torch.compile the call
becomes one of PyTorch's custom operators, which then does the same.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import _native
from ._config import Config, config_text
from ._frameworks._base import ReadOnlyError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

OPERATORS = {operator.name: operator for operator in _native.operators()}

_run = _native.run
# These are torch.compiler and torch._C, once the program has imported PyTorch.
_compiler: Any = None
_torch_core: Any = None


def _run_while_tracing(function: Callable[[], bool]) -> Callable[[], bool]:
    """Does what torch.compiler.assume_constant_result does, without an import of PyTorch.

    Tracing a read of sys.modules, Dynamo would walk all of it, and fail if one of its own imports came in between.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_run_while_tracing
def _find_torch() -> bool:
    global _compiler, _torch_core
    if _compiler is None:
        _torch_core, _compiler = sys.modules.get("torch._C"), sys.modules.get("torch.compiler")
    return _compiler is not None


@_run_while_tracing
def _has_dynamo() -> bool:
    return "torch._dynamo" in sys.modules and _find_torch()


def is_in_graph() -> bool:
    """Whether PyTorch is tracing the caller."""
    return _find_torch() and bool(_compiler.is_compiling() or _torch_core._is_tracing())


def call(name: str, *arguments: Any, config: Config | None = None) -> Any:
    """Takes an argument for each of the operator's parameters but its "results", in the order of its entry."""
    constraints = "" if config is None else config_text(config)
    if is_in_graph():
        from ._frameworks._torch_operators import call_in_graph

        return call_in_graph(name, arguments, constraints)
    try:
        return _run(OPERATORS[name], arguments, constraints)
    except ReadOnlyError as error:
        error.rename(OPERATORS[name], arguments)
        raise


def wants_gradient(*arrays: Any) -> bool:
    """Says whether PyTorch's autograd is recording for any of these."""
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return _find_torch() and bool(_torch_core.is_grad_enabled())
    return False


def outside_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a public function that is no operator. torch.compile breaks its graph there, and traces nothing inside."""

    @functools.wraps(function)
    def untraced(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        # Until that module is loaded, nothing has been compiled, and loading it takes a second.
        if not _has_dynamo():
            return function(*arguments, **keywords)
        result: Result = _compiler.disable(function)(*arguments, **keywords)
        return result

    return untraced
