"""LoRA on packed layers, as a custom module of peft."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import peft
import torch
from peft.tuners import lora
from transformers.pytorch_utils import Conv1D

from .._frameworks._torch import FRAMEWORK as TORCH
from ..nn import _model
from ..nn._convert import convert
from ..nn._linear import Linear
from ..nn._saving import prepare_for_saving

# The others change the base layer's weight, or read it as a parameter.
_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_OF_THE_HUB = ("cache_dir", "revision", "subfolder", "token")


def add_lora(model: Any, config: Any, **options: Any) -> Any:
    """peft.get_peft_model for a model with packed layers. `config` is a LoraConfig."""
    _model.check_model(model)
    return peft.get_peft_model(model, _for_packed_layers(config, model), **options)


def load_lora(model: Any, name: str | os.PathLike[str], adapter_name: str = "default", **options: Any) -> Any:
    """peft.PeftModel.from_pretrained for a model with packed layers. One that has adapters gets another."""
    _model.check_model(model)
    name = os.fspath(name)
    stored = peft.PeftConfig.from_pretrained(name, **{key: options[key] for key in _OF_THE_HUB if key in options})
    config = _for_packed_layers(stored, model)
    if not isinstance(model, peft.PeftModel):
        return peft.PeftModel.from_pretrained(model, name, adapter_name, config=config, **options)
    config.inference_mode = not options.get("is_trainable")
    model.add_adapter(adapter_name, config)
    model.load_adapter(name, adapter_name, **options)
    return model


def merge_lora(model: Any, format: str | None = None, **options: Any) -> Any:
    """Adds the active adapters into their layers, and returns the base model without them.

    Args:
        model: what `add_lora` or `load_lora` has returned.
        format: packs each of those layers again as soon as it is merged. Without it they become float layers.
        options: `group_size`, `symmetric` and `activations`, as in `convert`.
    """
    if not isinstance(model, peft.PeftModel):
        raise TypeError(f"model is of type {type(model).__name__}: pass what add_lora or load_lora has returned")
    if format is None and options:
        raise ValueError(f"{', '.join(options)} would say how to quantise, and there is no format: give one")
    pack_again: Any = None if format is None else functools.partial(convert, format=format, progress=False, **options)
    if pack_again is not None:  # Bad options must show before the first layer changes.
        pack_again(torch.nn.Linear(1, 1, device=next(model.parameters()).device))
    for layer in model.modules():
        if isinstance(layer, LoraLinear):
            layer.pack_again = pack_again
    merged = model.merge_and_unload()
    prepare_for_saving(merged)
    return merged


def _for_packed_layers(config: Any, model: Any) -> Any:
    if not isinstance(config, peft.LoraConfig) or config.peft_type != peft.PeftType.LORA:
        raise TypeError(f"config is of type {type(config).__name__}, and packed layers take only a peft.LoraConfig")
    if config.use_dora or config.init_lora_weights not in _INITIALISATIONS:
        asked = "use_dora" if config.use_dora else f"init_lora_weights={config.init_lora_weights!r}"
        raise ValueError(f"config has {asked}, which needs the base layers' float weights: leave it out")
    config = copy.deepcopy(config)
    config._register_custom_module({Linear: LoraLinear})
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        config.target_modules = _linear_layers(model)
    return config


def _linear_layers(model: Any) -> set[str]:
    """peft would find only the float ones. Like it, this leaves out the head."""
    head = _model.head_of(model) if hasattr(model, "get_output_embeddings") else []
    layers = (name for name, each in model.named_modules() if isinstance(each, Linear | torch.nn.Linear | Conv1D))
    return {name for name in layers if name not in head}


class LoraLinear(lora.Linear):
    """While it is merged, its base layer is a float one. The packed one waits, so that unmerging is exact."""

    base_layer: Any
    pack_again: Callable[[Any], Any] | None = None

    def __init__(self, base_layer: Any, adapter_name: str, **options: Any) -> None:
        if type(base_layer) is not Linear or base_layer.activation is not None:
            raise ValueError(f"{base_layer!r} has an activation or is one rank's part, so an adapter cannot add to it")
        super().__init__(base_layer, adapter_name, **options)
        self.fan_in_fan_out = base_layer._store.transposed
        self._waiting: list[Linear] = []  # In a list it is no child, and stays out of the state_dict.

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        dtype = self.base_layer.weight.dtype
        if not self._waiting:
            self._waiting.append(self.base_layer)
            self.base_layer = _unpacked(self.base_layer)
        try:
            self.base_layer.float()  # so that the sum is rounded once
            super().merge(safe_merge, adapter_names)
        finally:
            self.base_layer.to(dtype)
            if not self.merged:
                self._restore()

    def unmerge(self) -> None:
        self.merged_adapters.clear()
        if self._waiting:
            self._restore()

    def _restore(self) -> None:
        self.base_layer = self._waiting.pop().to(self.base_layer.weight.device, self.base_layer.weight.dtype)

    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: Any) -> Any:
        if merge:
            self.merge(safe_merge, adapter_names)
        self._waiting.clear()
        return self.pack_again(self.base_layer) if self.merged and self.pack_again else self.base_layer


def _unpacked(packed: Linear) -> Any:
    """A float32 layer of the class that the packed one replaced."""
    n, k, values = packed.out_features, packed.in_features, packed.weight._weight._unpack_for(TORCH)
    with torch.device("meta"):
        dense = Conv1D(n, k) if packed._store.transposed else torch.nn.Linear(k, n)
    dense.weight = torch.nn.Parameter(values.t().contiguous() if packed._store.transposed else values, False)
    dense.bias = copy.deepcopy(packed.bias)
    _model.take_over(dense, packed)
    return dense
