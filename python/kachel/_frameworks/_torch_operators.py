"""The table's operators as custom operators of PyTorch, so that torch.compile keeps them in its graph.

Each entry gives `kachel::name`, which allocates its results. One that takes `out` also gives `kachel::name_out`, which
writes it. The kernel is chosen inside the operator, so that no graph depends on a size.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._call import OPERATORS
from .._devices import CPU
from .._dtypes import dtype_spelling, element_type
from .._native import View
from .._weight import WITHOUT_TENSOR, PackedWeight, not_packed
from . import _torch_gradient
from ._torch import DTYPES, FRAMEWORK
from ._torch_weights import find_packed, info_in, packed_in_copy

# What a parameter of each kind is in a schema. A weight and named arrays have a text beside their tensors.
_SCHEMA_TYPES = {
    "array": "Tensor{mark} {name}",
    "arrays": "Tensor{mark}[] {name}",
    "named arrays": "Tensor[] {name}, float[] {name}_numbers, str {name}_names",
    "weight": "Tensor {name}, str {name}_form",
    "integer": "int {name}",
    "optional integer": "int? {name}",
    "integers": "int[] {name}",
    "float": "float {name}",
    "optional float": "float? {name}",
    "flag": "bool {name}",
    "text": "str {name}",
    "optional type": "str? {name}",
    "choice": "str? {name}",
}
_SIZE_IF_UNKNOWN = 64  # It stands in the checks for a size that depends on data.

_library = torch.library.Library("kachel", "FRAGMENT")


class Parameter(NamedTuple):
    """A plain copy of the extension's, which torch.compile can read."""

    name: str
    kind: str
    role: str
    is_optional: bool


_PARAMETERS = {
    name: tuple(Parameter(each.name, each.kind, each.role, each.is_optional) for each in entry.parameters)
    for name, entry in OPERATORS.items()
}


def call_in_graph(name: str, arguments: tuple[Any, ...], config: str) -> Any:
    """torch.compile traces this function in the place of the extension's `run`."""
    if not any(isinstance(array, torch.Tensor) for argument in arguments for array in _items_of(argument)):
        return _run_untraced(name, arguments, config)
    custom_operator, flat = operator_call(name, arguments, config)
    returned = custom_operator(*flat)
    given = _given_outputs(name, arguments)
    if not given:
        return returned
    new = iter(returned if isinstance(returned, tuple) else [returned])
    return _as_returned([given[each.name] if each.name in given else next(new) for each in _returned(name, False)])


def operator_call(name: str, arguments: tuple[Any, ...], config: str) -> tuple[Any, tuple[Any, ...]]:
    """Gives PyTorch's operator for a call of the table, and that operator's arguments."""
    writes = len(_given_outputs(name, arguments)) > 0
    flat = []
    for each, value in zip(_passed(name), arguments, strict=True):
        if writes or each.role != "output":
            flat += _flattened(each, value)
    return getattr(torch.ops.kachel, f"{name}_out" if writes else name).default, (*flat, config)


def _passed(name: str) -> list[Parameter]:
    return [each for each in _PARAMETERS[name] if each.role != "result"]


def _given_outputs(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {
        each.name: list(value) if each.kind == "arrays" else value
        for each, value in zip(_passed(name), arguments, strict=True)
        if each.role == "output" and value is not None
    }


@torch.compiler.disable
def _run_untraced(name: str, arguments: tuple[Any, ...], config: str) -> Any:
    return _native.run(OPERATORS[name], arguments, config)


@torch.compiler.assume_constant_result
def _give_tensors() -> bool:
    """This runs while the graph is traced. PyTorch 2.11 could not pass it one weight, so it serves all."""
    for weight in list(WITHOUT_TENSOR):
        weight._give_tensor()
    return True


@torch.compiler.assume_constant_result
def _spelling(dtype: Any) -> str:
    """torch.compile cannot follow NumPy's types, so this runs while the graph is traced."""
    return dtype_spelling(dtype)


def _items_of(argument: Any) -> Sequence[Any]:
    if isinstance(argument, dict):
        return list(argument.values())
    return argument if isinstance(argument, list | tuple) else [argument]


def _flattened(parameter: Parameter, value: Any) -> list[Any]:
    """Gives the operator's arguments for one of the entry's."""
    kind = parameter.kind
    if parameter.role != "value":
        for array in _items_of(value):
            if isinstance(array, torch.Tensor):
                FRAMEWORK.refuse_gradient(parameter.name, array)
    if kind == "weight":
        if not isinstance(value, PackedWeight):
            raise not_packed(parameter.name, value)
        if value._made_without_tensor:
            _give_tensors()
        return [value._tensor, value._form]
    if kind == "named arrays":
        numbers = {key: float(item) for key, item in value.items() if isinstance(item, int | float)}
        arrays = {key: item for key, item in value.items() if key not in numbers}
        return [list(arrays.values()), list(numbers.values()), ",".join([*arrays, *numbers])]
    if kind == "arrays":
        return [[] if value is None else list(value)]
    if value is None:
        return [False if kind == "flag" else None]
    if kind == "optional type":
        return [_spelling(value)]
    if kind == "integers":
        return [[operator.index(each) for each in value]]
    if kind in ("integer", "optional integer"):
        return [operator.index(value)]  # A symbolic integer becomes a constant of the graph.
    return [bool(value) if kind == "flag" else value]


def _unflattened(name: str, writes: bool, flat: Iterator[Any], fake: bool) -> tuple[Any, ...]:
    """Gives the entry's arguments for the operator's."""
    array = _described if fake else lambda _, tensor: tensor
    arguments = []
    for each in _passed(name):
        value: Any = None if each.role == "output" and not writes else next(flat)
        if each.kind == "weight":
            form = next(flat)
            value = info_in(form) if fake else find_packed(value) or packed_in_copy(value, form)
        elif each.kind == "named arrays":
            numbers, names = next(flat), next(flat)
            named = zip(names.split(",") if names else [], [*value, *numbers], strict=True)
            value = {key: array(key, item) if isinstance(item, torch.Tensor) else item for key, item in named}
        elif each.kind == "arrays" and value is not None:
            value = [array(each.name, item) for item in value]
        elif each.kind == "array" and value is not None:
            value = array(each.name, value)
        arguments.append(value)
    return tuple(arguments)


def _hint(size: Any) -> int:
    """Gives the value that a symbolic size has in the traced call, without tying the graph to it."""
    hint = size if isinstance(size, int) else size.node.hint
    return _SIZE_IF_UNKNOWN if hint is None else int(hint)


def _described(name: str, tensor: Any) -> View:
    shape, strides = [_hint(size) for size in tensor.shape], [_hint(stride) for stride in tensor.stride()]
    return View(tensor, 0, element_type(name, tensor.dtype), CPU, shape, strides)


def _returned(name: str, writes: bool) -> list[Parameter]:
    return [each for each in _PARAMETERS[name] if each.role == "result" or (each.role == "output" and not writes)]


def _as_returned(results: list[Any]) -> Any:
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def _run(name: str, writes: bool, *flat: Any) -> Any:
    results = _native.run(OPERATORS[name], _unflattened(name, writes, iter(flat), fake=False), flat[-1])
    if not writes:
        return results
    roles = [each.role for each in _returned(name, False)]
    paired = zip(roles, results if len(roles) > 1 else [results], strict=True)
    return _as_returned([result for role, result in paired if role == "result"])


def _run_fake(name: str, writes: bool, *flat: Any) -> Any:
    device = next(item.device for value in flat for item in _items_of(value) if isinstance(item, torch.Tensor))
    arguments = _unflattened(name, writes, iter(flat), fake=True)
    results = [
        torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=DTYPES[type_], device=device)
        for type_, shape, order in OPERATORS[name].new_results(arguments)
    ]
    return results if any(each.kind == "arrays" for each in _returned(name, writes)) else _as_returned(results)


def _schema(name: str, writes: bool) -> str:
    arguments = []
    for place, each in enumerate(_passed(name)):
        if each.role == "output" and not writes:
            continue
        is_written = each.role in ("output", "updated")
        mark = f"(a{place}!)" if is_written else "?" if each.is_optional and each.kind == "array" else ""
        arguments.append(_SCHEMA_TYPES[each.kind].format(name=each.name, mark=mark))
    results = ["Tensor[]" if each.kind == "arrays" else "Tensor" for each in _returned(name, writes)]
    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    return f"({', '.join(arguments)}, str config) -> {returns}"


def _define(name: str, writes: bool) -> None:
    own_name = f"{name}_out" if writes else name
    _library.define(own_name + _schema(name, writes), tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(own_name, functools.partial(_run, name, writes), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kachel::{own_name}", functools.partial(_run_fake, name, writes), lib=_library)


for _name, _parameters in _PARAMETERS.items():
    _define(_name, writes=False)
    if any(_each.role == "output" for _each in _parameters):
        _define(_name, writes=True)

# This cannot wait for kachel.nn: once PyTorch has traced an operator, it remembers that it found no gradient.
torch.library.register_autograd("kachel::linear", _torch_gradient.backward, setup_context=_torch_gradient.remember)
