"""Experts. As for linear layers, vLLM's own method makes the parameters. vLLM also keeps the router."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, UnquantizedFusedMoEMethod

from ..._ops.moe import moe
from ..._warm_up import warm_up
from ..._weight import PackedWeight
from ...nn._operators import GATES
from ...nn._store import Store
from . import _held, _parameters
from ._linear import is_plain_gptq

_SCHEMES: dict[str, _parameters.Reader] = {
    "AutoAWQMoEMethod": _parameters.awq,
    "AutoGPTQMoEMethod": _parameters.gptq,
    "Fp8MoEMethod": _parameters.octets,
    "GptOssMxfp4MoEMethod": _parameters.mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _parameters.mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _parameters.nvfp4,
    "CompressedTensorsW8A8Fp8MoEMethod": _parameters.octets,
    "CompressedTensorsW8A8Int8MoEMethod": _parameters.octets,
    "CompressedTensorsWNA16MoEMethod": _parameters.packed_integers,
}
_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": "swiglu_oai",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
}
# A method's other attributes stay hidden, as models take them for leave to run vLLM's kernels on the parameters.
_READ_BY_LOADERS = ("use_global_sf", "weight_dtype", "weight_scale_refine")
_INTERLEAVED = "swiglu_oai"
_CONSTANTS_OF_GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0}


def method_for(layer: Any, method: Any) -> Any:
    if isinstance(method, UnquantizedFusedMoEMethod):
        return method
    if reason := _why_not(layer, method):
        _held.give_back("experts", reason)
        return method
    return _held.under_the_name_of(method, KachelMoEMethod)


def _why_not(layer: Any, method: Any) -> str | None:
    config, activation = layer.moe_config, _ACTIVATIONS.get(layer.activation.value)
    constants = _CONSTANTS_OF_GPT_OSS if activation == _INTERLEAVED else {}
    if type(method).__name__ not in _SCHEMES or not is_plain_gptq(method):
        return f"they take {type(method).__name__}"
    if activation is None or any(getattr(layer, n) not in (None, constants.get(n)) for n in _CONSTANTS_OF_GPT_OSS):
        return f"it lacks their activation, {layer.activation.value} with their constants"
    if layer.apply_router_weight_on_input:
        return "the router's weights scale their input"
    if config.dp_size > 1 or config.is_sequence_parallel or config.moe_parallel_config.enable_eplb:
        return "tokens or experts move between ranks"
    return "they take adapters" if config.is_lora_enabled else None


class KachelMoEMethod(FusedMoEMethodBase):
    topk_indices_dtype = torch.int32
    is_monolithic = False

    def __init__(self, method: Any) -> None:
        super().__init__(method.moe)
        self._method = method
        self._stores: dict[str, Store] = {}
        for name in _READ_BY_LOADERS:
            if hasattr(method, name):
                setattr(self, name, getattr(method, name))

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size_per_partition: int, *args: Any) -> Any:
        sizes = self._method.maybe_roundup_sizes(hidden_size, intermediate_size_per_partition, *args)
        self._is_padded = tuple(sizes) != (hidden_size, intermediate_size_per_partition)
        return sizes

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **others: Any
    ) -> None:
        self._hidden, self._inner, self._dtype = hidden_size, intermediate_size_per_partition, others["params_dtype"]
        sizes = {"hidden_size": hidden_size, "intermediate_size_per_partition": intermediate_size_per_partition}
        self._method.create_weights(layer=layer, num_experts=num_experts, **sizes, **others)
        for parameter in layer.parameters(recurse=False) if self._is_padded else ():
            parameter.data.view(torch.uint8).zero_()  # No loader writes the padding, which must add nothing.

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if _held.is_held(layer, self._stores):
            return
        self._activation = _ACTIVATIONS[layer.activation.value]
        try:
            weights = self._pack(layer)
        except ValueError as error:
            if self._stores:
                raise
            _held.give_back("a layer of experts", error)
            layer._replace_quant_method(self._method)
            self._method.process_weights_after_loading(layer)
            return
        _held.hold(layer, weights, self._stores)
        self._w1, self._w2 = (store.weight._weight for store in self._stores.values())
        if self._activation == _INTERLEAVED and (bias := getattr(layer, "w13_bias", None)) is not None:
            bias.data = bias.data[:, self._gate_first(bias.device)]
        _held.logger.info_once("Kachel serves experts in %s.", self._w1.format)
        if self._w1.device != "cpu":
            x = torch.zeros(1, self._hidden, dtype=self._dtype, device=self._w1.device)
            weights_of_slots = torch.zeros(1, layer.top_k, device=x.device)
            warm_up(moe, x, self._w1, self._w2, weights_of_slots.int(), weights_of_slots, **self._options(layer))

    def _gate_first(self, device: Any) -> Any:
        return torch.arange(2 * self._inner, device=device).view(-1, 2).T.flatten()

    def _pack(self, layer: Any) -> dict[str, PackedWeight]:
        gated, reader = self._activation in GATES, _SCHEMES[type(self._method).__name__]
        block = getattr(self._method, "scale_block_size", None) or getattr(layer, "weight_block_size", None)
        first = _parameters.Parameters(
            _held.parameters_of(layer, "w13_"), [self._inner] * (1 + gated), self._hidden, block
        ).read(reader)
        if self._activation == _INTERLEAVED:
            first = first.with_rows(self._gate_first(first.weight.device))
        w1 = _held.packed(first, self._dtype, gated)
        del first
        second = _parameters.Parameters(_held.parameters_of(layer, "w2_"), [self._hidden], self._inner, block)
        return {"w13_": w1, "w2_": _held.packed(second.read(reader), self._dtype)}

    def _options(self, layer: Any) -> dict[str, Any]:
        bias1, bias2 = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
        return {"activation": self._activation, "bias1": bias1, "bias2": bias2}

    def apply(self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *_: Any, **__: Any) -> Any:
        """vLLM runs the shared experts. An id of -1, for padding or for another rank's expert, adds 0."""
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return moe(x, self._w1, self._w2, topk_ids.int(), topk_weights, **self._options(layer))
