"""Between PyTorch's tensors and the stored form's arrays, neither of which knows the other's bfloat16 and float8."""

from typing import Any

import numpy as np
import torch

from .._checkpoints._tensor import Tensor
from .._dtypes import dtype_spelling
from .._plain import Array


def from_array(array: Array) -> Any:
    """Shares its memory. The array is dense."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).reshape(array.shape)


def as_stored(name: str, origin: str, tensor: Any) -> Tensor:
    elements = tensor.detach().contiguous().reshape(-1)

    def read_bytes(start: int, count: int) -> Array:
        return np.array(elements.view(torch.uint8)[start : start + count].cpu().numpy() if count else [], np.uint8)

    return Tensor(name, origin, dtype_spelling(tensor.dtype), tuple(tensor.shape), read_bytes)


def aligned(tensor: Any) -> Any:
    """The tensor, or a copy if it starts in the middle of an element, as one that is mapped from a file can."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor
