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

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

OPERATORS = {operator.name: operator for operator in _native.operators()}

_run = _native.run
_modules = sys.modules


def call(name: str, *arguments: Any, config: Config | None = None) -> Any:
    """Takes an argument for each of the operator's parameters but its "results", in the order of its entry."""
    constraints = "" if config is None else config_text(config)
    # The package torch has a __getattr__, which makes its attributes slower to find than its modules.
    compiler = _modules.get("torch.compiler")
    if compiler is not None and (compiler.is_compiling() or _modules["torch._C"]._is_tracing()):
        from ._frameworks._torch_operators import call_in_graph

        return call_in_graph(name, arguments, constraints)
    return _run(OPERATORS[name], arguments, constraints)


def outside_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a public function that is no operator. torch.compile breaks its graph there, and traces nothing inside."""

    @functools.wraps(function)
    def untraced(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        torch = _modules.get("torch")
        # Until that module is loaded, nothing has been compiled, and loading it takes a second.
        if torch is None or "torch._dynamo" not in _modules:
            return function(*arguments, **keywords)
        result: Result = torch.compiler.disable(function)(*arguments, **keywords)
        return result

    return untraced
