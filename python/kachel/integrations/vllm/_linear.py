"""Linear layers. vLLM's own method makes the parameters, so that its loading, fusing and sharding stay as they are."""

import math
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from ..._ops.linear import linear
from ..._ops.row import quantize
from ..._warm_up import warm_up
from ...nn._operators import multiply, narrowed, rows_worth_quantising, weight_in
from ...nn._store import Store
from . import _held, _parameters

# By the class of the method, or of its scheme: what reads the parameters, and the checkpoint's format of activations.
_SCHEMES: dict[str, tuple[_parameters.Reader, str | None]] = {
    "AutoAWQLinearMethod": (_parameters.awq, None),
    "AutoAWQMarlinLinearMethod": (_parameters.awq, None),
    "AutoGPTQLinearMethod": (_parameters.gptq, None),
    "Fp8LinearMethod": (_parameters.octets, "fp8"),
    "CompressedTensorsW4A4Fp4": (_parameters.nvfp4, None),
    "CompressedTensorsW4A4Mxfp4": (_parameters.mxfp4, None),
    "CompressedTensorsW8A16Fp8": (_parameters.octets, None),
    "CompressedTensorsW8A8Fp8": (_parameters.octets, "fp8"),
    "CompressedTensorsW8A8Int8": (_parameters.octets, "int8"),
    "CompressedTensorsWNA16": (_parameters.packed_integers, None),
}


def method_for(layer: Any, method: Any) -> Any:
    if isinstance(method, UnquantizedLinearMethod):
        return method
    name = _scheme_of(layer, method)
    if name not in _SCHEMES or not is_plain_gptq(method):
        _held.give_back("linear layers", f"they take {name}")
        return method
    return _held.under_the_name_of(method, KachelLinearMethod)


def _scheme_of(layer: Any, method: Any) -> str:
    name = type(method).__name__
    return type(layer.scheme).__name__ if name == "CompressedTensorsLinearMethod" else name


def is_plain_gptq(method: Any) -> bool:
    """vLLM refuses the others today. It is true of every other scheme."""
    config = getattr(method, "quant_config", None)
    return getattr(config, "is_sym", True) and not getattr(config, "desc_act", False)


class KachelLinearMethod(LinearMethodBase):
    def __init__(self, method: Any) -> None:
        self._method = method
        self._stores: dict[str, Store] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: Any,
        **attributes: Any,
    ) -> None:
        self._k, self._widths, self._dtype = input_size_per_partition, list(output_partition_sizes), params_dtype
        self._method.create_weights(
            layer, input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype, **attributes
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if _held.is_held(layer, self._stores):
            return
        reader, self._x_format = _SCHEMES[_scheme_of(layer, self._method)]
        block = getattr(layer, "weight_block_size", None)
        try:
            if getattr(layer, "is_bmm", False):
                raise ValueError("the model reads its tensors itself")
            parameters = _parameters.Parameters(_held.parameters_of(layer), self._widths, self._k, block)
            weight = _held.packed(parameters.read(reader), self._dtype)
        except ValueError as error:
            if self._stores:
                raise
            _held.give_back("a linear layer", error)
            layer.quant_method = self._method
            self._method.process_weights_after_loading(layer)
            return
        _held.hold(layer, {"": weight}, self._stores)
        # With this attribute, the layer before it would quantise x for vLLM's kernel.
        vars(layer).pop("_input_quant_key", None)
        self._form, self._n = weight._form, weight.shape[0]
        self._x_group = None if block is None else int(block[1])
        _held.logger.info_once("Kachel serves linear layers in %s.", weight.format)
        if weight.device != "cpu":
            warm_up(weight, self._dtype)
            if self._x_format is not None:
                warm_up(weight, self._x_format, group_size=self._x_group, out_dtype=self._dtype)

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        # To read a layer's values, as for latent attention, vLLM multiplies it by an identity, which may be float32.
        if self._x_format is None or x.dtype is torch.float32:
            x, out_dtype = narrowed(x, self._dtype)
            return multiply(x, layer.weight, self._form, bias, None, out_dtype)
        return _linear_in_8_bits(x, layer.weight, bias, self._n, self._x_format, self._x_group)


@torch.library.custom_op("kachel::linear_in_8_bits", mutates_args=())
def _linear_in_8_bits(
    x: torch.Tensor, memory: torch.Tensor, bias: torch.Tensor | None, n: int, format: str, group_size: int | None
) -> torch.Tensor:
    """vLLM traces a model once for all batches, so the choice by the number of rows must lie inside an operator."""
    w = weight_in(memory)
    pays = math.prod(x.shape[:-1]) >= rows_worth_quantising(w)
    return linear(quantize(x, format, group_size) if pays else x, w, bias, out_dtype=x.dtype)


@_linear_in_8_bits.register_fake
def _(x: Any, memory: Any, bias: Any, n: int, format: str, group_size: int | None) -> Any:
    return x.new_empty((*x.shape[:-1], n))
