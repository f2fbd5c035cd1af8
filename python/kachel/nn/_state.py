"""A packed weight in a state_dict, where its tensors are those of the stored form."""

from typing import Any

import torch

from .._checkpoints import _stored
from .._checkpoints._layer import Layer
from .._frameworks._torch import FRAMEWORK as TORCH
from .._plain import unpack_plain
from ._store import Store
from ._tensors import as_stored, from_array

STORED_PARTS = (_stored.DESCRIPTION, *_stored.PARTS)


def save_store(store: Store, destination: dict[str, Any], prefix: str, float_key: str, activations: str | None) -> None:
    """`float_key` is the name of the tensor that the weight has replaced, and gets the placeholder."""
    for part, array in _stored.encode(unpack_plain(store.weight._packed, TORCH), activations).items():
        destination[prefix + part] = from_array(array)
    destination[float_key] = from_array(_stored.PLACEHOLDER)


def stored_layer(state_dict: dict[str, Any], prefix: str) -> Layer:
    name = prefix.removesuffix(".")
    parts = [part for part in STORED_PARTS if prefix + part in state_dict]
    tensors = [as_stored(f"{name}.{part}", "state_dict", state_dict[prefix + part]) for part in parts]
    return _stored.Stored().layers({tensor.name: tensor for tensor in tensors})[name]


def check_shape(store: Store, shape: tuple[int, ...]) -> None:
    if shape != store.weight.shape:
        raise ValueError(f"it has shape {shape} in the state_dict, and {store.weight.shape} in the model")


def check_bias(bias: Any, key: str, values: Any) -> None:
    """PyTorch would refuse the bias only after the weight has been written."""
    if bias is not None and isinstance(values, torch.Tensor) and values.shape != bias.shape:
        raise ValueError(
            f"{key} has shape {tuple(values.shape)} in the state_dict, and {tuple(bias.shape)} in the model"
        )
