"""A layer's `weight`: a packed weight that model code can also read as the tensor which it replaced."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .._frameworks import _torch_gradient
from .._weight import PackedWeight
from . import _operators

_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
# The method that Dynamo calls with an operator's operands swapped, and what takes them in their written order.
_SWAPPED = {
    "__getitem__": operator.getitem,
    "add": torch.add,
    "mul": torch.mul,
    "__rsub__": torch.sub,
    "__rdiv__": torch.div,
    "__rpow__": torch.pow,
}
_X_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OF_THE_DEVICE = ("get_device", "is_cpu", "is_cuda", "is_meta")
_OF_THE_FORM = ("dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size")
# These would hand out the memory of a copy that is about to be freed.
_OF_THE_MEMORY = ("data_ptr", "storage", "untyped_storage")
_READ_ONLY = (
    "a kachel.nn.Linear's weight is packed and frozen, so it cannot be changed as a tensor: use weight.update() or "
    "load_state_dict(), or name this layer in the skip of kachel.nn.convert"
)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _call(function, args, {})


class Matrix:
    """A packed weight or its transpose, in the place of a frozen tensor.

    Its form is known without any work, and a product along K runs on the packed weight. All else unpacks the values.
    """

    def __init__(self, weight: PackedWeight, dtype: Any, x_dtype: Any, transposed: bool) -> None:
        self._weight, self._shape = weight, weight.shape
        self._x_dtype = x_dtype
        self._tensor, self._form = weight._tensor, weight._form
        self._transposed = transposed
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._weight.shape[::-1] if self._transposed else self._weight.shape

    @property
    def device(self) -> Any:
        return self._tensor.device

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "Matrix":
        if requires_grad:
            raise RuntimeError(_READ_ONLY)
        return self

    def detach(self) -> "Matrix":
        return self

    def t(self) -> "Matrix":
        return Matrix(self._weight, self.dtype, self._x_dtype, not self._transposed)

    def transpose(self, dim0: int, dim1: int) -> "Matrix":
        return self if (0, 1)[dim0] == (0, 1)[dim1] else self.t()

    data = property(detach)
    T = mT = property(t)  # noqa: N815

    __matmul__ = _method(torch.matmul)
    __getitem__ = _method(torch.Tensor.__getitem__)
    __setitem__ = _method(torch.Tensor.__setitem__)
    __add__ = __radd__ = _method(torch.add)
    __mul__ = __rmul__ = _method(torch.mul)
    __sub__ = _method(torch.sub)
    __rsub__ = _method(torch.rsub)
    __truediv__ = _method(torch.div)
    __pow__ = _method(torch.pow)
    __neg__ = _method(torch.neg)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _OF_THE_MEMORY or not hasattr(torch.Tensor, name):
            raise AttributeError(f"the packed weight of a kachel.nn.Linear has no attribute {name!r}")
        if name in _OF_THE_DEVICE:
            return getattr(self._tensor, name)
        if callable(getattr(torch.Tensor, name)) and name not in _OF_THE_FORM:
            return functools.partial(_call_method, name, self)
        n, k = self._shape
        return getattr(torch.empty((k, n) if self._transposed else (n, k), dtype=self.dtype, device="meta"), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """With this, PyTorch's own modules also leave their fused paths, which would bypass a converted layer."""
        if torch.compiler.is_dynamo_compiling() and len(args) == 2 and not kwargs:
            function, args = _as_written(function, *args)
        return _call(function, args, kwargs or {})

    def _values(self) -> Any:
        values = _torch_gradient.unpack(self._tensor, *self._weight.shape).to(self.dtype)
        return values.t().contiguous() if self._transposed else values

    def _times(self, x: Any, bias: Any = None) -> Any:
        """x times the transpose of the packed weight, as the layer computes it."""
        x, out_dtype = _operators.narrowed(x, self._x_dtype)
        return _operators.multiply(x, self._tensor, self._form, bias, None, out_dtype)


class LayerWeight(Matrix, PackedWeight):  # type: ignore[misc]
    """Where a tensor and a packed weight have the same name for something, it keeps the packed weight's meaning."""

    def __init__(self, weight: PackedWeight, dtype: Any, transposed: bool) -> None:
        weight._give_tensor()
        PackedWeight.__init__(self, weight._packed, weight._origin)
        Matrix.__init__(self, weight, dtype, _operators.x_dtype_for(weight), transposed)
        self._device_name = _DeviceName(weight.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def device(self) -> Any:
        return self._tensor.device if torch.compiler.is_compiling() else self._device_name

    def to(self, *args: Any, **kwargs: Any) -> Any:
        first, *others = *args, *kwargs.values()
        if others or isinstance(first, torch.dtype | torch.Tensor):
            return _call_method("to", self, *args, **kwargs)
        return LayerWeight(self._weight.to(first), self.dtype, self._transposed)

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerWeight, (self._weight, self.dtype, self._transposed)


class _DeviceName(str):
    """A packed weight's device is a string, and model code expects a torch.device."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return str(torch.device(self).type)

    @property
    def index(self) -> Any:
        return torch.device(self).index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | torch.device) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _Unpacked(torch.Tensor):
    """A view of the unpacked values. Writing to it would not reach the weight, so that stays an error."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call_read_only(function, args, kwargs or {})


def _as_written(function: Any, left: Any, right: Any) -> tuple[Any, tuple[Any, Any]]:
    """Dynamo takes a left operand that is no tensor for a number, and swaps the two, even for `w @ x` and `w[i]`."""
    if function is torch.Tensor.matmul:
        if _fit(left, right) and _fit(right, left):
            raise RuntimeError("torch.compile cannot tell x @ weight from weight @ x here: write it as torch.matmul")
        return torch.matmul, (left, right) if _fit(left, right) else (right, left)
    if isinstance(right, Matrix) and function.__name__ in _SWAPPED:
        return _SWAPPED[function.__name__], (right, left)
    return function, (left, right)


def _fit(left: Any, right: Any) -> bool:
    return bool(left.size(-1) == right.size(-min(right.ndim, 2)))


def _call_method(name: str, *args: Any, **kwargs: Any) -> Any:
    if name.endswith("_"):
        raise RuntimeError(_READ_ONLY)
    return _call(getattr(torch.Tensor, name), args, kwargs)


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is torch.nn.functional.linear and kwargs.keys() <= {"bias"}:
        (x, w), bias = args[:2], args[2] if len(args) == 3 else kwargs.get("bias")
        if _can_multiply(x, w, transposed=False) and (bias is None or bias.shape == w._weight.shape[:1]):
            return w._times(x, bias)
    if function in _MATMULS and not kwargs:
        left, right = args
        if _can_multiply(left, right, transposed=True):
            return right._times(left)
        if _can_multiply(right, left, transposed=False):
            return left._times(right) if right.ndim == 1 else left._times(right.mT).mT.contiguous()
    if torch.compiler.is_compiling():
        return function(*_map(_values_of, args), **_map(_values_of, kwargs))
    with torch.inference_mode(False):  # or the values would not count the writes to them
        args, kwargs = _map(_read_only_values_of, (args, kwargs))
    return _call_read_only(function, args, kwargs)


def _can_multiply(x: Any, w: Any, transposed: bool) -> bool:
    is_activations = isinstance(x, torch.Tensor) and x.dtype in _X_DTYPES
    return is_activations and isinstance(w, Matrix) and w._transposed == transposed


def _values_of(argument: Any) -> Any:
    return argument._values() if isinstance(argument, Matrix) else argument


def _read_only_values_of(argument: Any) -> Any:
    return argument._values().as_subclass(_Unpacked) if isinstance(argument, Matrix) else argument


def _call_read_only(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    views: list[tuple[Any, int]] = []

    def note(each: Any) -> None:
        if isinstance(each, _Unpacked):
            views.append((each, each._version))

    def mark_if_view(result: Any) -> Any:
        is_dense = isinstance(result, torch.Tensor) and result.layout is torch.strided
        is_view = is_dense and any(result.untyped_storage() is view.untyped_storage() for view, _ in views)
        return result.as_subclass(_Unpacked) if is_view else result

    with torch._C.DisableTorchFunctionSubclass():
        _map(note, (args, kwargs))
        result = function(*args, **kwargs)
        if any(view._version != version for view, version in views):
            raise RuntimeError(_READ_ONLY)
        return _map(mark_if_view, result)


def _map(function: Callable[[Any], Any], nested: Any) -> Any:
    if type(nested) is dict:
        return {name: _map(function, each) for name, each in nested.items()}
    if type(nested) in (list, tuple):
        return type(nested)([_map(function, each) for each in nested])
    return function(nested)
