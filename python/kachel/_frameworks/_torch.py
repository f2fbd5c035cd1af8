"""PyTorch, by address and strides. From PyTorch 2.10 on, src/python/torch.cpp does the common cases itself."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from .._devices import CPU, device_name
from .._dtypes import DTYPE_NAMES, element_type
from .._native import Type, View, use_amd_gpus
from ._base import Framework

DTYPES = {type_: getattr(torch, name) for type_, name in DTYPE_NAMES.items() if hasattr(torch, name)}
TYPES = {dtype: type_ for type_, dtype in DTYPES.items()}

# PyTorch for ROCm calls its GPUs and their streams "cuda" too.
if getattr(torch.version, "hip", None):
    use_amd_gpus()


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The private function is the one that torch.compile's generated code calls. It builds no Stream object.
_current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


@functools.cache
def _torch_device(device: int) -> Any:
    return torch.device(device_name(device))


def _has_tangent(tensor: Any) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _without_memory(name: str, tensor: Any) -> ValueError:
    if tensor.is_nested:
        return ValueError(f"{name} is a nested tensor: pass its parts one by one, or pad it")
    if tensor.layout != torch.strided:
        return ValueError(f"{name} has the layout {tensor.layout}: pass {name}.to_dense()")
    return ValueError(f"{name} has no memory of its own, as under torch.vmap: pass a plain tensor")


def _shortcuts() -> SimpleNamespace | None:
    """Apart from DLPack's interface, these are the functions that torch.compile's generated code calls."""
    guards = torch._C._dynamo.guards
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(exchange_api).__name__ != "PyCapsule":
        return None
    return SimpleNamespace(
        exchange_api=exchange_api,
        dtypes=DTYPES,
        is_neg=torch.Tensor.is_neg,
        is_grad_enabled=torch.is_grad_enabled,
        forward_ad=forward_ad,
        empty_on_cpu=guards._empty_strided_cpu,
        empty_on_gpu=guards._empty_strided_cuda,
        count_gpus=torch.cuda.device_count,
        current_gpu=getattr(torch._C, "_cuda_getDevice", None),
        current_stream=_current_stream,
        increment_versions=torch._C._increment_version,
    )


class PyTorch(Framework):
    name = "PyTorch"
    shortcuts = _shortcuts()

    def view(self, name: str, array: Any) -> View:
        type_ = TYPES.get(array.dtype) or element_type(name, array.dtype)
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{name} is on the device {array.device}: move it to the CPU or a GPU")
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view: pass {name}.resolve_neg()")
        try:
            address, shape, strides = array.data_ptr(), array.shape, array.stride()
        except RuntimeError as error:
            raise _without_memory(name, array) from error
        if not address and array.numel():
            raise _without_memory(name, array)
        return View(array, address, type_, array.get_device(), shape, strides)

    def empty(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        # PyTorch parses separate sizes faster than a tuple, but a scalar has none to give.
        tensor = torch.empty(*(shape or [()]), dtype=DTYPES[type_], device=_torch_device(device))
        return View(tensor, tensor.data_ptr(), type_, device, shape, None)

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], type_: Type, device: int) -> View:
        tensor = torch.empty_strided(shape, strides, dtype=DTYPES[type_], device=_torch_device(device))
        return View(tensor, tensor.data_ptr(), type_, device, shape, strides)

    def contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def has_device(self, device: int) -> bool:
        return device == CPU or bool(torch.cuda.is_available())

    def current_gpu(self) -> int:
        return int(torch.cuda.current_device()) if torch.cuda.is_available() else 0

    def stream(self, device: int) -> int:
        return 0 if device == CPU else _current_stream(device)

    def mark_written(self, out: Any) -> None:
        # A backward pass that saved the old values then fails, instead of using the new ones.
        torch.autograd.graph.increment_version(out)

    def refuse_class(self, name: str, array_class: type) -> None:
        if getattr(array_class, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {array_class.__name__}, which has its own operators: pass a plain tensor")

    def refuse_gradient(self, name: str, array: Any) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and Kachel computes no gradient: "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )
        self.refuse_tangent(name, array)

    def refuse_tangent(self, name: str, array: Any) -> None:
        if getattr(forward_ad, "_current_level", 0) >= 0 and _has_tangent(array):
            raise ValueError(f"{name} has a tangent, and Kachel computes no gradient: pass {name}.detach()")


FRAMEWORK = PyTorch()
